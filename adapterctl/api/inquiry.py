"""What `verify` hands to the check of an export, and what it gets back."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from adapterctl.api import places, references, sources
from adapterctl.checkpoints.checkpoint import Checkpoint, Location
from adapterctl.errors import RefusedError
from adapterctl.merging.bases import as_trained
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.outputs.receipts import Receipt
from adapterctl.parallel import Workers

if TYPE_CHECKING:
    from adapterctl.runtime.loading import Reference


@dataclass(frozen=True, slots=True)
class Findings:
    """The fields of `Verification` that a check fills in."""

    strength: float | None = None
    distance: float | None = None
    floor: float | None = None
    modules_checked: int = 0
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Inquiry:
    """An export whose files match its receipt."""

    folder: Path
    receipt: Receipt
    workers: Workers
    cleanup: ExitStack
    given_base: Location | None = None
    given_adapters: Sequence[Location] = ()
    ignore_fields: Collection[str] = ()
    trust_remote_code: bool = False

    @cached_property
    def base(self) -> tuple[Checkpoint, Quantisation]:
        """The base that it was made from, and how the export took it."""
        return references.recorded_base(
            self.folder, self.receipt, self.given_base, self.workers, self.cleanup
        )

    def ingredients(self) -> Iterator[Ingredient]:
        """The adapters that it was made from, one at a time, in the receipt's order."""
        known: dict[str, Location] = dict(places.last_of_all(self.receipt.fingerprint))
        wanted = {d for record in self.receipt.adapters for d in (record.digest, record.initial)}
        for given in self.given_adapters:
            if (digest := sources.read(given, self.workers, self.ignore_fields).digest) in wanted:
                known[digest] = given
            else:
                raise RefusedError(f"{self.folder} was not made from {given}.")
        for record in self.receipt.adapters:
            yield references.recorded_ingredient(
                self.folder, record, self.workers, known, self.ignore_fields
            )

    def reference(self, ingredients: list[Ingredient]) -> "Reference":
        """These adapters, for PEFT to attach to the base as it was trained."""
        stored, flags = self.base
        adapters = [ingredient.adapter for ingredient in ingredients]
        trained = as_trained(stored, adapters, flags, self.trust_remote_code)
        return references.reference_for(trained, ingredients, self.trust_remote_code)

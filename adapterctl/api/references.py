"""Find the adapters and the base that an output is to be judged against."""

import tempfile
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.records import read_recorded
from adapterctl.api import places, sources
from adapterctl.api.unmerge import unmerge
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.errors import InputError, RefusedError, some
from adapterctl.exporters.vllm import bundle
from adapterctl.merging.bases import TrainedBase
from adapterctl.merging.contributions import Ingredient, check
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.outputs.receipts import AdapterRecord, Receipt
from adapterctl.parallel import Workers

if TYPE_CHECKING:
    from adapterctl.runtime.loading import Reference


def recorded_ingredients(folder: Path, receipt: Receipt, workers: Workers) -> list[Ingredient]:
    return [recorded_ingredient(folder, record, workers) for record in receipt.adapters]


def recorded_ingredient(
    folder: Path,
    record: AdapterRecord,
    workers: Workers,
    given: Mapping[str, Location] = {},
    ignored: Collection[str] = (),
) -> Ingredient:
    """``given`` says where the user keeps some adapters, by digest."""

    def find(digest: str) -> Adapter:
        if kept := read_recorded(folder, digest, workers):
            return kept
        if place := given.get(digest) or places.last(digest):
            with suppress(InputError):
                if (found := sources.read(place, workers, ignored)).digest == digest:
                    return found
        if registered := sources.with_digest(digest, workers):
            return registered
        raise InputError(
            f"{folder} does not hold the adapter that it was made from, "
            f"{record.version or digest[:12]}, and that has moved or changed.",
            hint="Give it with --adapter, or pass --quick.",
        )

    initial = find(record.initial) if record.initial else None
    return Ingredient(find(record.digest), record.weight, initial)


def recorded_base(
    folder: Path, receipt: Receipt, given: Location | None, workers: Workers, cleanup: ExitStack
) -> tuple[Checkpoint, Quantisation]:
    """The base from where it was last seen, the undo or the Hub; and how the merge took it."""
    found = _find_base(folder, receipt, given, workers, cleanup)
    fingerprint, scheme = fingerprint_of(found, workers), receipt.trained_on
    if fingerprint not in (receipt.base.fingerprint, receipt.restores):
        raise RefusedError(f"{found.label} is not the base that {folder} was made from.")
    if scheme is None or fingerprint != receipt.base.fingerprint:  # The latter is decoded already.
        return found, Quantisation(trained_on="none")
    return found, Quantisation.trained_in(scheme)


def _find_base(
    folder: Path, receipt: Receipt, given: Location | None, workers: Workers, cleanup: ExitStack
) -> Checkpoint:
    wanted = receipt.base
    if given is not None:
        return open_checkpoint(given)
    included = folder / bundle.BASE if receipt.settings.get("include_base") else None
    for place in filter(None, (included, places.last(str(wanted.fingerprint)))):
        with suppress(InputError):
            if fingerprint_of(found := open_checkpoint(place), workers) == wanted.fingerprint:
                return found
    if receipt.restores:
        unmerge(folder, restored := scratch_folder(cleanup) / "base")
        return open_checkpoint(restored)
    if wanted.repository:
        return open_checkpoint(f"{wanted.repository}@{wanted.revision}")
    raise InputError(
        f"{folder} does not hold its base, and that has moved.",
        hint="Give it with --base.",
    )


def scratch_folder(cleanup: ExitStack) -> Path:
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="adapterctl-")))


def reference_for(
    base: TrainedBase, ingredients: list[Ingredient], trust_remote_code: bool
) -> "Reference":
    checked = [check(base, ingredient) for ingredient in ingredients]
    if problems := [problem for _, found in checked for problem in found]:
        labels = some(ingredient.adapter.label for ingredient in ingredients)
        raise InputError(f"Can't attach {labels} to {base.stored.label}.", problems)
    from adapterctl.runtime.attaching import Attachment
    from adapterctl.runtime.loading import Reference

    attachments = [
        Attachment(binding, ingredient.weight, ingredient.initial)
        for (binding, _), ingredient in zip(checked, ingredients, strict=True)
    ]
    scheme = base.route.trained_on
    return Reference(base.stored, scheme, base.layout, attachments, trust_remote_code)

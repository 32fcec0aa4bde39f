"""Turn the arguments of `gate` and `eval` into the models that they score."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from adapterctl.adapters import checks
from adapterctl.adapters.reading import read_adapter
from adapterctl.api import inputs
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.errors import InputError
from adapterctl.evaluation.subjects import Subject
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.quantised import route
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.outputs.receipts import Receipt, read_receipt
from adapterctl.parallel import Workers


@dataclass(frozen=True, slots=True)
class Opener:
    workers: Workers
    cleanup: ExitStack
    base: Location | None = None
    flags: Quantisation = field(default_factory=Quantisation)
    ignored: Collection[str] = ()

    def bare(
        self, checkpoint: Checkpoint, flags: Quantisation, *ingredients: Ingredient
    ) -> Subject:
        scheme = route.choose(checkpoint, [i.adapter for i in ingredients], flags).trained_on
        label = f"{checkpoint.label} in {scheme.kind}" if scheme else checkpoint.label
        return Subject(label, checkpoint, fingerprint_of(checkpoint, self.workers), scheme)

    def candidate(self, reference: Location, initial: Location | None = None) -> Subject:
        """An adapter on its base, or a folder that `merge` wrote."""
        folder = Path(reference).expanduser()
        if receipt := read_receipt(folder):
            return self._merged(folder, receipt)
        adapter = read_adapter(reference, self.workers, self.ignored)
        if faults := [problem for problem in adapter.problems if problem != checks.IDLE]:
            raise InputError(f"Can't use {adapter.label}.", faults)
        start = read_adapter(initial, self.workers, self.ignored) if initial else None
        ingredient = Ingredient(adapter, initial=start)
        stored = (
            open_checkpoint(self.base)
            if self.base
            else inputs._recorded_base([adapter], [adapter.base])
        )
        return self.bare(stored, self.flags, ingredient).with_adapter(ingredient)

    def _merged(self, folder: Path, receipt: Receipt) -> Subject:
        raise NotImplementedError

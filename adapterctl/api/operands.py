"""Open the adapters of `combine` and `resize`, and their base only if the result depends on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from adapterctl.adapters import initialisations
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.provenance import Training
from adapterctl.adapters.updates import Replacement
from adapterctl.algebra import unbound
from adapterctl.algebra.fits import Stored
from adapterctl.api import inputs, kinship, outlines, sources
from adapterctl.api.preparing import Preparer
from adapterctl.checkpoints.checkpoint import Checkpoint, Location
from adapterctl.checkpoints.layout import Layout
from adapterctl.errors import InputError, some
from adapterctl.exporters import plain
from adapterctl.merging.bases import TrainedBase, as_trained
from adapterctl.merging.changes import Contribution
from adapterctl.merging.contributions import Ingredient, contribute, stored_at


@dataclass(frozen=True, slots=True)
class Operands:
    contributions: list[Contribution]
    layout: Layout
    training: Training | None
    notes: list[str]
    base: Checkpoint | None = None
    stored: Stored = field(default_factory=dict)  # The base's tensors, as training saw them.


def best_informed(adapters: list[Adapter]) -> Adapter:
    """Their bases are the same, and a version knows best where that is."""
    return max(adapters, key=lambda a: (bool(a.version), bool(a.base)))


class OperandPreparer(Preparer):
    def read(self, given: list[Location], weights: Sequence[float] | None) -> list[Ingredient]:
        inputs.check_counts(given, weights, self.initial_adapter)
        adapters = [sources.read(each, self.workers, self.ignore_fields) for each in given]
        start = self.initial_adapter
        initial = None if start is None else sources.read(start, self.workers, self.ignore_fields)
        if faults := [
            f"{a.label}: {fault}"
            for a in adapters
            for fault in (*a.obstacles, *a.problems, *initialisations.problems(a, initial))
        ]:
            raise InputError(f"Can't use {some(a.label for a in adapters)}.", faults)
        each = zip(adapters, inputs.weights_for(adapters, weights), strict=True)
        return [Ingredient(adapter, weight, initial) for adapter, weight in each]

    def bind(self, ingredients: list[Ingredient], need: str | None) -> Operands:
        """``need`` says why the base must be opened, if it must."""
        adapters = [ingredient.adapter for ingredient in ingredients]
        if not (self.allow_base_mismatch and self.base is not None):
            kinship.require_one_base(adapters, self.base is not None, self.workers)
        training = kinship.training(adapters, self.flags)
        notes = [f"{adapter.label}: {repair}" for adapter in adapters for repair in adapter.repairs]
        if training and training.scheme and (silent := [a for a in adapters if not a.training]):
            labels = some(adapter.label for adapter in silent)
            notes.append(f"Took {labels} to be trained on the base in {training.scheme}.")
        if self.base is None and need is None:
            recorded = best_informed(adapters).base
            names = recorded and outlines.layout(recorded, adapters, self.trust_remote_code)
            if not names:
                notes.append("Found no base to check the tensors' names against. --base gives one.")
            elif misnamed := [a.label for a in adapters if unbound.is_misnamed(a, names)]:
                need = f"The base's modules have other names than in {some(misnamed)}"
        if self.base is None and need is None:
            found = [Contribution(unbound.bind(i.adapter), i.weight) for i in ingredients]
            parameters = {n: p for by in found for n, p in by.binding.layout.parameters.items()}
            return Operands(found, Layout(None, parameters, {}), training, notes)
        base = self._open_base(adapters, need)
        for adapter in adapters:
            mismatch = sources.check_base(adapter, base, self.allow_base_mismatch, self.workers)
            notes += filter(None, [mismatch])
        trained = as_trained(base, adapters, self.flags, self.trust_remote_code)
        found = [self._contribution(trained, ingredient) for ingredient in ingredients]
        notes += [f"{by.binding.adapter.label}: {r}" for by in found for r in by.binding.repairs]
        stored = stored_at(trained.weights, trained.layout)
        return Operands(found, trained.layout, training, notes, base, stored)

    def _open_base(self, adapters: list[Adapter], need: str | None) -> Checkpoint:
        try:
            return self.checkpoint(best_informed(adapters))
        except InputError as error:
            why = f"{need}. " if self.base is None else ""
            raise InputError(why + error.summary, error.problems, error.hint) from error

    def _contribution(self, base: TrainedBase, ingredient: Ingredient) -> Contribution:
        """Less the saved tensors that equal the base's, which clash with nothing."""
        found, problems = contribute(base, ingredient, self.workers)
        reduced, problems = (
            (found.binding, problems) if problems else plain.reduced(base, ingredient)
        )
        if problems:
            label = ingredient.adapter.label
            raise InputError(f"Can't attach {label} to {base.stored.label}.", problems)
        bound = [b for b in found.binding.bound if not isinstance(b.update, Replacement)]
        bound += [b for b in reduced.bound if isinstance(b.update, Replacement)]
        repairs = list(dict.fromkeys([*found.binding.repairs, *reduced.repairs]))
        return replace(found, binding=replace(found.binding, bound=bound, repairs=repairs))

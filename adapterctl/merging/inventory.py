"""Say what becomes of every tensor: the base's, and those that the adapters bring."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from adapterctl.adapters.checks import changes_something
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Layout, Place
from adapterctl.checkpoints.tensors import BITS, FLOAT_NAMES, Tensor
from adapterctl.errors import some
from adapterctl.merging import ties
from adapterctl.merging.changes import Change, Contribution, step_for
from adapterctl.merging.steps import Step


@dataclass(slots=True)
class Inventory:
    steps: dict[str, Step] = field(default_factory=dict)
    prefix: str = ""  # What was put before the base's names.
    architecture: str | None = None  # Set when the output is another class of model.
    resized: dict[str, int] = field(default_factory=dict)
    untied: bool = False
    problems: list[str] = field(default_factory=list)


def take_inventory(
    base: Checkpoint, layout: Layout, contributions: list[Contribution], dtype: str
) -> Inventory:
    return _Taker(base, layout, contributions, dtype).take()


class _Taker:
    def __init__(
        self, base: Checkpoint, layout: Layout, contributions: list[Contribution], dtype: str
    ) -> None:
        self.base, self.layout, self.dtype = base, layout, dtype
        self.contributions = contributions
        self.result = Inventory()
        self.changes: dict[str, list[Change]] = {}
        self.slots: dict[str, list[str]] = defaultdict(list)  # Each parameter's stored names.
        for name in base.tensors:
            if place := layout.places.get(name):
                self.slots[place.parameter].append(name)
        for by in contributions:
            for bound in by.binding.bound:
                name = bound.place.parameter
                # A zero update needs no weight, such as the pooler that a bare body went without.
                if name in self.slots or name in layout.ties or changes_something(bound.entry):
                    self.changes.setdefault(name, []).append(Change(by, bound))
        self.by_expert: dict[tuple[str, int | None], list[Change]] = defaultdict(list)
        self.made: dict[str, Step] = {}  # By parameter; one of them, for a parameter in parts.

    def take(self) -> Inventory:
        stored = {parameter: self.base.tensors[names[0]] for parameter, names in self.slots.items()}
        tied = {*self.layout.ties, *self.layout.ties.values()}
        groups = []
        if tied & self.changes.keys():
            groups = ties.groups(self.layout, stored)
            ties.share(self.layout, groups, self.changes)
        self._deal_to_experts()
        for name, tensor in self.base.tensors.items():
            place = self.layout.places.get(name)
            if step := self._step(name, tensor, place):
                self.result.steps[name] = step
        added = self._new_parameters(groups, stored)
        self._check_sizes()
        self._check_head(tied)
        if added and self.layout.prefix:  # Older loaders ignore a head beside a bare body.
            prefix = self.result.prefix = self.layout.prefix
            steps = self.result.steps.items()
            self.result.steps = {prefix + n: replace(s, name=prefix + n) for n, s in steps}
        self.result.steps |= added
        return self.result

    def _deal_to_experts(self) -> None:
        """Each keeps its changes in their order, which is the order of the product's sum."""
        for parameter, changes in self.changes.items():
            experts = {self.layout.places[name].expert for name in self.slots.get(parameter, ())}
            for change in changes:
                own = change.bound.place.expert
                for expert in experts - {None} if own is None else {own}:
                    self.by_expert[parameter, expert].append(change)

    def _output_dtype(self, original: Tensor | None) -> str:
        """Tensors that the base keeps wider than the rest, such as routers, stay as they are."""
        if original is None:
            return self.dtype
        follows = original.dtype in FLOAT_NAMES and BITS[original.dtype] <= BITS[self.base.dtype]
        return self.dtype if follows and self.dtype != self.base.dtype else original.dtype

    def _step(self, name: str, original: Tensor | None, place: Place | None) -> Step | None:
        dtype = self._output_dtype(original)
        changes = self.changes.get(place.parameter, []) if place else []
        if place and place.expert is not None:
            changes = self.by_expert[place.parameter, place.expert]
        if place and changes:
            try:
                step = step_for(name, dtype, original, place, changes)
            except ValueError as fault:
                self.result.problems.append(f"{name} {fault}.")
                return None
        elif original:
            step = Step(name, dtype, original, name)
        else:
            return None
        if place:
            self.made[place.parameter] = step
        return step

    def _new_parameters(
        self, groups: list[list[str]], stored: dict[str, Tensor]
    ) -> dict[str, Step]:
        """The heads that the base lacks, and the tied weights that have to be written apart."""
        originals: dict[str, Tensor | None] = dict.fromkeys(self.changes)
        for group in groups:
            originals |= dict.fromkeys(group, next((stored[m] for m in group if m in stored), None))
        added = {}
        for parameter, original in originals.items():
            if parameter not in stored and (
                step := self._step(parameter, original, Place(parameter))
            ):
                added[parameter] = replace(step, base_name=None)
        apart = [group for group in groups if not self._agree(group)]
        self.result.untied = bool(apart)
        for group in groups:
            # One flag governs every tie, so clearing it means writing all of them out.
            if group in apart or (apart and self.layout.flag_unties):
                continue
            keep = [m for m in group if m in stored] or group[:1]
            added = {name: s for name, s in added.items() if name not in group or name in keep}
        return added

    def _agree(self, group: list[str]) -> bool:
        steps = [self.made[member] for member in group if member in self.made]
        return all(steps[0].equals(step) for step in steps[1:])

    def _check_sizes(self) -> None:
        for by in self.contributions:
            for counted, number in by.binding.resized.items():
                if self.result.resized.setdefault(counted, number) != number:
                    self.result.problems.append(
                        f"The adapters disagree on the size of the {counted}."
                    )
        for name, step in self.made.items():
            parameter = self.layout.parameters[name]
            wanted = self.result.resized.get(parameter.sized_by or "")
            if wanted is not None and step.shape[parameter.axis] != wanted:
                self.result.problems.append(
                    f"Training resized the {parameter.sized_by} to {wanted:,}, but {name} was not "
                    "saved. Add its module to modules_to_save, or pass save_embedding_layers=True."
                )

    def _check_head(self, tied: set[str]) -> None:
        layout = self.layout
        if not layout.has_head or layout.architecture in (
            self.base.config.get("architectures") or ()
        ):
            return
        self.result.architecture = layout.architecture
        present = {*self.slots, *self.changes}
        present |= {layout.ties[name] for name in present & layout.ties.keys()}
        present |= {name for name in tied if layout.ties.get(name) in present}
        if missing := [name for name in layout.parameters if name not in present]:
            self.result.problems.append(
                f"{layout.architecture} needs {some(missing)}, which it does not find in the base. "
                "Training started them at random and they were never saved, so its result is "
                "lost. Train again with their modules in modules_to_save. If it was "
                "trained with no head, set its task_type to FEATURE_EXTRACTION."
            )

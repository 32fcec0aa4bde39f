"""The model that is exported, as the merge steps that make each of its parameters."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from adapterctl.checkpoints.layout import Layout, Parameter, Place
from adapterctl.checkpoints.tensors import FLOAT_NAMES, Shape, Tensor
from adapterctl.documents import Json
from adapterctl.exporters.onnx import senses
from adapterctl.exporters.onnx.weights.recipes import Part
from adapterctl.merging import companions
from adapterctl.merging.plan import MergePlan
from adapterctl.merging.steps import Step

Steps = dict[str, list[Step]]
"""By parameter: one step, or several that stack. Tied parameters have the very same list."""


@dataclass(frozen=True, slots=True)
class Source:
    architecture: str
    config: Json
    steps: Steps
    image_size: list[int] | None  # What its processor cuts images to.
    blank: set[str] = field(default_factory=set)  # Parameters that have zeros for want of values.
    notes: list[str] = field(default_factory=list)
    experts: dict[str, Parameter] = field(default_factory=dict)

    @classmethod
    def merged(cls, plan: MergePlan) -> Self:
        layout = plan.trained.layout
        assert layout.architecture
        config, notes = plan.config | {"architectures": [layout.architecture]}, []
        if "SequenceClassification" in layout.architecture and config.get("pad_token_id") is None:
            end = config.get("eos_token_id")
            if (end := next(iter(end), None) if isinstance(end, list) else end) is not None:
                config["pad_token_id"] = end
                notes.append(f"The model names no padding token. Pad with its end token, {end}.")
        steps = _by_parameter(plan.steps.values(), layout, plan.prefix, config)
        if config.get("model_type") in senses.JOINED:
            notes.append("Only the language model was exported, so the graph takes text alone.")
        size = _image_size(plan.files)
        return cls(layout.architecture, config, steps, size, set(), notes, experts_of(layout))

    def without_adapter(self, plan: MergePlan) -> Self:
        """The base, in this model's class and shapes."""
        plain = (Step(name, t.dtype, t, name) for name, t in plan.base.tensors.items())
        steps = _by_parameter(plain, plan.trained.layout, "", plan.base.config)
        shapes, own = self.shapes, replace(self, steps=steps).shapes
        blank = {name for name, shape in shapes.items() if own.get(name) != shape}
        for name in blank:
            steps[name] = [Step(name, "F32", Tensor.of(np.zeros(shapes[name], np.float32)), None)]
        return replace(self, steps={name: steps[name] for name in shapes}, blank=blank)

    @property
    def shapes(self) -> dict[str, Shape]:
        def stacked(first: Step, *rest: Step) -> Shape:
            return (first.shape[0] * (1 + len(rest)), *first.shape[1:]) if rest else first.shape

        shapes = {name: stacked(*steps) for name, steps in sorted(self.steps.items())}
        return shapes | {name: found.shape for name, found in self.experts.items()}

    @property
    def ties(self) -> dict[str, str]:
        """Each parameter that shares its values, and the first one that has them."""
        first: dict[int, str] = {}
        owners = {n: first.setdefault(id(steps), n) for n, steps in sorted(self.steps.items())}
        return {name: owner for name, owner in owners.items() if name != owner}

    def is_flipped(self, step: Step, parameter: str) -> bool:
        """Whether each expert is stored transposed, as Qwen3-VL's are."""
        return step.stacked and step.shape != self.experts[parameter].shape

    def pieces(self, parts: Iterable[Part]) -> Iterator[tuple[Step, range]]:
        """The steps that make these parts, each with the range of its first dimension to take."""
        for part in parts:
            at = 0
            for step in self.steps[part.parameter]:
                sizes = self.experts[part.parameter].shape[:2] if step.stacked else step.shape[:1]
                height = math.prod(sizes)
                if rows := range(max(part.start - at, 0), min(part.stop - at, height)):
                    yield step, rows
                at += height


def experts_of(layout: Layout) -> dict[str, Parameter]:
    """Other parameters have three dimensions too, such as a vision model's class token."""
    return {n: found for n, found in layout.parameters.items() if found.experts and "expert" in n}


def _by_parameter(steps: Iterable[Step], layout: Layout, prefix: str, config: Json) -> Steps:
    placed: dict[str, dict[Place, Step]] = defaultdict(dict)
    experts = experts_of(layout)
    for step in steps:
        place = layout.place(step.name) or layout.place(step.name.removeprefix(prefix))
        if (
            place
            and step.source.dtype in FLOAT_NAMES
            and senses.is_exported(config, place.parameter)
        ):
            stacked = place.parameter in experts and place.expert is None
            placed[place.parameter][place] = replace(step, stacked=stacked)
    found = {
        name: [parts[place] for place in sorted(parts, key=lambda p: (p.expert or 0, p.part))]
        for name, parts in placed.items()
    }
    ties = layout.ties
    for source in set(ties.values()):
        group = [source, *(alias for alias in ties if ties[alias] == source)]
        if owner := next((found[name] for name in group if name in found), None):
            found |= {name: owner for name in group if _agree(found.get(name, owner), owner)}
    return found


def _agree(left: list[Step], right: list[Step]) -> bool:
    """Many checkpoints store a tied weight twice."""
    pairs = zip(left, right, strict=True)
    return left is right or all(a.equals(b) and a.source.equals(b.source) for a, b in pairs)


def _image_size(files: companions.Files) -> list[int] | None:
    settings = companions.document(files, "preprocessor_config.json")
    cropped = settings.get("do_center_crop") and settings.get("crop_size")
    match cropped or settings.get("size"):
        case int(side) | {"shortest_edge": int(side)}:
            return [side, side]
        case {"height": int(height), "width": int(width)}:
            return [height, width]
    return None

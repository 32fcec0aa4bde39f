"""Plan an ONNX folder, and write it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.tensors import BITS
from adapterctl.errors import InputError, RefusedError, some
from adapterctl.exporters.onnx import accompanying, swapping, templates
from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.templates import Edits, Template
from adapterctl.exporters.onnx.weights import writing
from adapterctl.merging import choice
from adapterctl.merging.bases import TrainedBase
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.plan import MergePlan, plan_merge
from adapterctl.merging.rounding import Retention
from adapterctl.outputs.staging import Stage
from adapterctl.parallel import Workers


@dataclass(frozen=True, slots=True)
class Job:
    plans: list[MergePlan]  # One for each adapter, or one for a model with none.
    adapted: list[Source]  # What each of those makes.
    base: Source
    names: list[str]  # The adapters'.
    dtype: str
    bits: int | None
    swappable: bool

    @property
    def stored(self) -> Source:
        """Whose values the data file has."""
        return self.base if self.swappable else self.adapted[0]

    @property
    def trained_on(self) -> Scheme | None:
        return self.plans[0].trained.route.trained_on

    @property
    def least_space(self) -> int:
        shapes, ties = self.stored.shapes, self.stored.ties
        count = sum(math.prod(shape) for name, shape in shapes.items() if name not in ties)
        return count * (self.bits or BITS[self.dtype]) // 8


@dataclass(frozen=True, slots=True)
class Written:
    template: Template
    cached: bool
    retention: Retention
    adapter_files: list[list[str]]
    notes: list[str]


def plan(
    trained: TrainedBase,
    ingredients: Sequence[Ingredient],
    dtype: str,
    bits: int | None,
    swappable: bool,
    workers: Workers,
) -> Job:
    adapters = [ingredient.adapter for ingredient in ingredients]
    groups = [[ingredient] for ingredient in ingredients] or [[]]
    plans = [plan_merge(trained, group, workers, dtype=dtype) for group in groups]
    adapted = [Source.merged(each) for each in plans]
    base = adapted[0].without_adapter(plans[0])
    refuse(trained, adapters, _misfits(plans, adapted) if swappable and adapters else [])
    return Job(plans, adapted, base, swapping.names_for(adapters), dtype, bits, swappable)


def refuse(trained: TrainedBase, adapters: Sequence[Adapter], problems: list[str]) -> None:
    if problems:
        labels = some(adapter.label for adapter in adapters) or trained.stored.label
        raise InputError(f"Can't export {labels} to ONNX.", problems)


def _misfits(plans: list[MergePlan], adapted: list[Source]) -> list[str]:
    """One graph has one shape for each weight, and one padding token."""
    problems, shapes = [], adapted[0].shapes
    first = plans[0].ingredients[0].adapter.label
    for each, source in zip(plans, adapted, strict=True):
        label, known = each.ingredients[0].adapter.label, each.trained.layout.parameters
        own = source.shapes
        if grown := [
            n for n in own if known[n].sized_by == "vocabulary" and own[n] != known[n].shape
        ]:
            problems.append(f"{label} resizes {grown[0]}. Export it merged, without --swappable.")
        elif other := [name for name in sorted(own | shapes) if own.get(name) != shapes.get(name)]:
            problems.append(f"{label} and {first} differ in the shape of {other[0]}. Export each.")
        elif source.config.get("pad_token_id") != adapted[0].config.get("pad_token_id"):
            problems.append(f"{label} and {first} pad with different tokens. Export each.")
    return problems


def write(
    job: Job, fingerprint: str, stage: Stage, workers: Workers, announce: Callable[[str], None]
) -> Written:
    """``fingerprint`` is the base's."""
    source = job.stored
    seal = swapping.seal_of(fingerprint, job.trained_on) if job.swappable else None
    traced, cached = templates.traced(source, job.dtype, workers, announce)
    inputs: set[str] = set()
    for adapted in job.adapted if job.swappable else ():
        for graph in traced.graphs.values():
            inputs.update(swapping.replaced(graph, adapted, job.base))
    edits = Edits(source.ties, job.bits, seal, sorted(inputs))
    template = templates.edited(traced, source, job.dtype, edits)
    for name, graph in template.graphs.items():
        stage.put(name, graph.model)
    by_name = zip(job.names or [""], zip(job.plans, job.adapted, strict=True), strict=True)
    files, notes = accompanying.gather(dict(by_name), template.genai, job.swappable)
    for name, content in files.items():
        stage.put(name, content)
    merger = writing.Merger(source, _dither(job, workers))
    writing.write(merger, template.recipes, stage, workers)
    adapter_files = [
        swapping.write(traced, adapted, job.base, seal, name, stage.folder) if seal else []
        for name, adapted in zip(job.names, job.adapted, strict=False)
    ]
    job.plans[0].base.check_unchanged()
    retention = writing.retention(merger, job.base)
    if retention.wanted and not retention.along:
        raise RefusedError("The export changed no weight: rounding erased the whole update.")
    return Written(template, cached, retention, adapter_files, notes)


def _dither(job: Job, workers: Workers) -> list[str]:
    """As in a merge, unbiased rounding takes over where nearest would lose the update."""
    if job.dtype == "F32" or job.swappable or job.bits:
        return []
    merge, rounding, _ = choice.settle(job.plans[0], "auto", workers)
    return [each.adapter.digest for each in merge.ingredients] if rounding == "unbiased" else []

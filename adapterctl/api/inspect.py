"""The ``inspect`` verb."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from adapterctl.adapters import experts, initialisations
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.reading import read_adapter
from adapterctl.adapters.updates import Entry, Gain, LowRank, OnParameter, Replacement, Rows, Shift
from adapterctl.api import inputs
from adapterctl.checkpoints.bitsandbytes import Kind
from adapterctl.checkpoints.checkpoint import Location, open_checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.errors import InputError
from adapterctl.merging.bases import as_trained
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.plan import plan_merge
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.merging.sizes import relative_size
from adapterctl.parallel import Workers


@dataclass(frozen=True, slots=True)
class ModuleSummary:
    name: str
    kind: str
    rank: int | None = None
    alpha: float | None = None
    scale: float | None = None
    norm: float | None = None  # The Frobenius norm of scale * B A.


@dataclass(frozen=True, slots=True)
class Inspection:
    adapter: str
    digest: str
    kind: str
    base: str | None  # As the adapter records it.
    trained_on: str | None  # "none" for a base that was not quantised; None when unknown.
    task: str | None
    ranks: list[int]
    alphas: list[float]
    targets: list[str]
    parameters: int
    modules: list[ModuleSummary]
    files: list[str]
    mergeable: bool
    repairs: list[str]
    problems: list[str]  # What is broken, or stands in a merge's way.
    base_fingerprint: str | None = None  # These two need a base.
    relative_sizes: dict[str, float] | None = None  # |update| / |weight|, by module.


def inspect(
    adapter: Location,
    *,
    base: Location | None = None,
    trained_on: Kind | Literal["none"] | None = None,
    ignore_fields: Collection[str] = (),
    trust_remote_code: bool = False,
    threads: int | None = None,
) -> Inspection:
    """Describe an adapter and what is wrong with it. With ``base``, check that it fits too."""
    with inputs.io_errors(), Workers(threads) as workers:
        found = read_adapter(adapter, workers, ignore_fields)
        problems = [*found.obstacles, *found.problems, *initialisations.problems(found, None)]
        fingerprint = sizes = None
        repairs = found.repairs
        if base is not None:
            checkpoint = open_checkpoint(base)
            fingerprint = fingerprint_of(checkpoint, workers)
            try:
                flags = Quantisation(trained_on=trained_on)
                trained = as_trained(checkpoint, [found], flags, trust_remote_code)
                plan = plan_merge(trained, [Ingredient(found)], workers)
            except InputError as error:
                problems = list(error.problems) or error.lines
            else:
                updated = [step for step in plan.steps.values() if step.is_updated]
                found_sizes = zip(updated, workers.map(relative_size, updated), strict=True)
                sizes = {module: size for step, size in found_sizes for module in step.modules}
                repairs = plan.repairs
        with np.errstate(all="ignore"):  # A broken adapter is described too.
            modules = [_summary(found, entry) for entry in found.entries]
    return Inspection(
        adapter=found.label,
        digest=found.digest,
        kind=_kind(found),
        base=found.base,
        trained_on=trained_on or (str(found.training.scheme or "none") if found.training else None),
        task=found.role.task,
        ranks=sorted({m.rank for m in modules if m.rank is not None} or _numbers(found, "r")),
        alphas=sorted(
            {m.alpha for m in modules if m.alpha is not None} or _numbers(found, "alpha")
        ),
        targets=sorted({_target(m.name) for m in modules}),
        parameters=sum(map(_elements, found.tensors.values())),
        modules=modules,
        files=sorted(found.files),
        mergeable=not problems,
        repairs=repairs,
        problems=problems,
        base_fingerprint=fingerprint,
        relative_sizes=sizes,
    )


def _elements(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def _numbers(adapter: Adapter, field: str) -> list[int]:
    value = adapter.config.get(field, adapter.config.get(f"lora_{field}"))
    return [value] if type(value) is int else []


def _target(module: str) -> str:
    """The last part of a module's name that is not a number."""
    return next((part for part in reversed(module.split(".")) if not part.isdigit()), module)


def _kind(adapter: Adapter) -> str:
    if adapter.method != "LORA":
        return adapter.method
    kind = "DoRA" if adapter.config.get("use_dora") else "LoRA"
    kind = f"rs{kind}" if adapter.config.get("use_rslora") else kind
    return f"{kind} ({adapter.initialisation})" if initialisations.alters_base(adapter) else kind


def _summary(adapter: Adapter, entry: Entry) -> ModuleSummary:
    match update := entry.update:
        case LowRank():
            kind = "low-rank" if update.magnitude is None else "low-rank with magnitudes"
            norm = update.norm()
            finite = norm if math.isfinite(norm) else None
            return ModuleSummary(
                entry.module, kind, update.rank, update.alpha, update.scale, finite
            )
        case OnParameter():
            name, scaling = experts.likely_parameter(update, adapter.config), update.scaling
            found = (scaling.rank_of(name), scaling.alpha_of(name), scaling.scale_of(name))
            return ModuleSummary(entry.module, "low-rank on a parameter", *found)
    kinds = {Gain: "gains", Shift: "bias", Rows: "token rows", Replacement: "replacement"}
    return ModuleSummary(entry.module or entry.target, kinds.get(type(update), adapter.method))

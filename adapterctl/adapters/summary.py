"""An adapter in figures, for `inspect` and for the registry."""

import math
from dataclasses import dataclass, replace

from adapterctl.adapters import experts, initialisations, naming
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.norms import norm_of, shares_of
from adapterctl.adapters.updates import Entry, Gain, LowRank, OnParameter, Replacement, Rows, Shift


@dataclass(frozen=True, slots=True)
class ModuleSummary:
    name: str
    kind: str
    rank: int | None = None
    alpha: float | None = None
    scale: float | None = None
    norm: float | None = None  # The update's Frobenius norm, where its factors tell it.


@dataclass(frozen=True)
class Outline:
    ranks: list[int]
    alphas: list[float]
    targets: list[str]
    parameters: int


def outline(adapter: Adapter) -> Outline:
    """Where a method's tensors are not read as updates, its config speaks for them."""
    modules = [_module(adapter, entry) for entry in adapter.entries]
    named = adapter.config.get("target_modules") or []
    return Outline(
        ranks=sorted({m.rank for m in modules if m.rank is not None} or _numbers(adapter, "r")),
        alphas=sorted(
            {m.alpha for m in modules if m.alpha is not None} or _numbers(adapter, "alpha")
        ),
        targets=sorted(
            {_target(m.name) for m in modules} or ([named] if isinstance(named, str) else named)
        ),
        parameters=sum(math.prod(tensor.shape) for tensor in adapter.tensors.values()),
    )


def measured_modules(adapter: Adapter) -> list[ModuleSummary]:
    return [
        replace(_module(adapter, entry), norm=norm_of(shares_of(adapter, entry)))
        for entry in sorted(adapter.entries, key=lambda entry: naming.by_depth(entry.target))
    ]


def kind_of(adapter: Adapter) -> str:
    if adapter.method != "LORA":
        return adapter.method
    kind = "DoRA" if adapter.config.get("use_dora") else "LoRA"
    kind = f"rs{kind}" if adapter.config.get("use_rslora") else kind
    return f"{kind} ({adapter.initialisation})" if initialisations.alters_base(adapter) else kind


def _numbers(adapter: Adapter, field: str) -> list[int]:
    value = adapter.config.get(field, adapter.config.get(f"lora_{field}"))
    return [value] if type(value) is int and abs(value) < 1 << 31 else []


def _target(module: str) -> str:
    """The last part of a module's name that is not a number."""
    return next((part for part in reversed(module.split(".")) if not part.isdigit()), module)


def _module(adapter: Adapter, entry: Entry) -> ModuleSummary:
    match update := entry.update:
        case LowRank():
            kind = "low-rank" if update.magnitude is None else "low-rank with magnitudes"
            return ModuleSummary(entry.module, kind, update.rank, update.alpha, update.scale)
        case OnParameter():
            name, scaling = experts.likely_parameter(update, adapter.config), update.scaling
            found = (scaling.rank_of(name), scaling.alpha_of(name), scaling.scale_of(name))
            return ModuleSummary(entry.module, "low-rank on a parameter", *found)
    kinds = {Gain: "gains", Shift: "bias", Rows: "token rows", Replacement: "replacement"}
    return ModuleSummary(entry.module or entry.target, kinds.get(type(update), adapter.method))

"""Gather every adapter's changes to one tensor into the step that makes it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from adapterctl.adapters.binding import Binding, Bound
from adapterctl.adapters.updates import Gain, LowRank, Replacement, Rows, Shift
from adapterctl.checkpoints.layout import Place
from adapterctl.checkpoints.tensors import FLOAT_NAMES, Float32Array, Tensor
from adapterctl.merging.steps import MAX_RANK, Rewrite, Step, stacked_rank
from adapterctl.merging.terms import term_for

if TYPE_CHECKING:
    from adapterctl.adapters.peft_layers import PeftLayers


@dataclass(frozen=True, slots=True, eq=False)
class Contribution:
    """An adapter, and how much of it to merge."""

    binding: Binding
    weight: float
    layers: "PeftLayers | None" = None


@dataclass(frozen=True, slots=True, eq=False)
class Change:
    by: Contribution
    bound: Bound


def step_for(
    name: str, dtype: str, original: Tensor | None, stored: Place, changes: list[Change]
) -> Step:
    """``original`` is the base's tensor at ``stored``, or None for a new head.

    Raises ValueError, with the reason, when the changes can't be made.
    """
    stored.require_supported()
    source = _source(original, stored, changes)
    terms, rewrites = [], []
    for change in changes:
        binding, at, update = change.by.binding, change.bound.place, change.bound.update
        if isinstance(update, LowRank | Gain | Shift):
            parameter = binding.parameter(at.parameter)
            if source.shape != (wanted := stored.shape_within(parameter.shape)):
                raise ValueError(f"is {list(source.shape)}, and the config implies {list(wanted)}")
            if term := term_for(binding.adapter, update, at, parameter, stored):
                terms.append(replace(term, weight=change.by.weight))
        elif change.by.layers and not isinstance(update, Replacement | Rows):
            if not stored.is_whole:
                raise ValueError("is stored in parts, which only LoRA can update")
            rewrites.append(
                Rewrite(partial(change.by.layers.merged, change.bound), change.by.weight)
            )
    if (rank := stacked_rank((t.row, len(t.up), len(t.down)) for t in terms)) > MAX_RANK:
        raise ValueError(f"gets updates of rank {rank:,} in all; the limit is {MAX_RANK:,}")
    rows = _rows(source, changes)
    if (terms or rewrites or rows or source.dtype != dtype) and source.dtype not in FLOAT_NAMES:
        raise ValueError(f"has the type {source.dtype}; only float32, float16 and bfloat16 merge")
    if rows and (terms or rewrites):
        values = source.values().copy()
        values[list(rows)] = list(rows.values())
        source, rows = Tensor.of(values), {}
    stacked = (
        bool(changes[0].by.binding.parameter(stored.parameter).experts) and stored.expert is None
    )
    return Step(
        name,
        dtype,
        source,
        name if source is original else None,
        tuple(terms),
        tuple(rewrites),
        tuple(sorted(rows.items())),
        tuple(dict.fromkeys(change.bound.entry.module for change in changes)),
        stacked,
    )


def _source(original: Tensor | None, stored: Place, changes: list[Change]) -> Tensor:
    """What the updates are added to: the base's tensor, unless an adapter saved its own."""
    saved: dict[Contribution, Tensor] = {}
    for change in changes:
        at, update = change.bound.place, change.bound.update
        if not isinstance(update, Replacement):
            continue
        if (at.parts, at.expert is None) != (stored.parts, stored.expert is None) or stored.flipped:
            raise ValueError("was saved whole by the adapter, fused differently than in the base")
        here = (at.expert, at.part) == (stored.expert, stored.part)
        if here and not saved.setdefault(change.by, update.tensor).equals(update.tensor):
            raise ValueError("was saved with two different values under its tied names")
    saved = {by: t for by, t in saved.items() if original is None or not t.equals(original)}
    if not saved:
        if original is None:
            raise ValueError("is updated, but it is neither in the base nor saved with the adapter")
        return original
    (first, tensor), *others = saved.items()
    if original is None or any(t.shape != original.shape for t in saved.values()):
        if not all(tensor.equals(other) for _, other in others):
            raise ValueError("is new or resized, and the adapters saved different values for it")
    elif others or first.weight != 1:
        before = original.values()
        return Tensor.of(_blend(before, [(by.weight, t.values()) for by, t in saved.items()]))
    return Tensor.of(tensor.values()) if tensor.dtype == "F64" else tensor


def _rows(source: Tensor, changes: list[Change]) -> dict[int, Float32Array]:
    trained: dict[int, list[tuple[float, Float32Array]]] = {}
    for change in changes:
        if isinstance(update := change.bound.update, Rows):
            for index, values in zip(update.indices, update.values, strict=True):
                trained.setdefault(index, []).append((change.by.weight, values))
    return {i: _blend(source.rows(i, i + 1).values()[0], found) for i, found in trained.items()}


def _blend(before: Float32Array, after: list[tuple[float, Float32Array]]) -> Float32Array:
    """A replacement is the update ``after - before``, weighted and summed like any other."""
    total = before * np.float64(1 - sum(weight for weight, _ in after))
    for weight, values in after:
        total += values * np.float64(weight)
    return total.astype(np.float32)

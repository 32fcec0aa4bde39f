"""The weighted sum of adapters as one LoRA: exact, by stacking factors, or within a budget."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from adapterctl.adapters.stacking import whole
from adapterctl.adapters.updates import LowRank, Shift
from adapterctl.algebra import saved
from adapterctl.algebra.dense import add_dense
from adapterctl.algebra.fits import Budget, Fit, Outcome, Stored
from adapterctl.algebra.sketching import Matrix, approximate
from adapterctl.algebra.truncation import exact, truncate
from adapterctl.checkpoints.layout import Layout, Place
from adapterctl.checkpoints.tensors import Float32Array
from adapterctl.errors import InputError, RefusedError, UsageError
from adapterctl.merging.changes import Change, Contribution
from adapterctl.parallel import Workers

MAX_WEIGHT = 1e6
"""With its inverse, it keeps the square of a real update within float32's range."""

Prune = Callable[[Place, list[tuple[float, LowRank]]], Float32Array]
Changes = dict[str, list[Change]]
"""By parameter."""


def add_up(
    contributions: list[Contribution],
    layout: Layout,
    stored: Stored,
    budget: Budget | None,
    prune: Prune | None,
    workers: Workers,
) -> Outcome:
    """``stored`` has the base's tensors, or nothing where the sum does not depend on them."""
    changes: Changes = defaultdict(list)
    for by in contributions:
        if not 1 / MAX_WEIGHT <= abs(by.weight) <= MAX_WEIGHT:
            sizes = f"from {1 / MAX_WEIGHT:g} to {MAX_WEIGHT:g}"
            raise UsageError(f"A weight's size must be {sizes}, not {by.weight:g}.")
        for bound in by.binding.bound:
            changes[bound.place.parameter].append(Change(by, bound))
    if clashes := saved.clashes(changes, layout):
        hint = "One adapter can't hold both. `adapterctl merge` can add them up in a whole model."
        raise RefusedError("The adapters clash.", clashes, hint)
    outcome, updates = Outcome(), {}
    for name, found in changes.items():
        if own := list(filter(saved.is_saved, found)):
            outcome.others += [(name, update) for update in saved.summed(name, own, stored)]
        if rest := [change for change in found if not saved.is_saved(change)]:
            updates[name] = rest
    factored = {name: found for name, found in updates.items() if all(map(_is_lora, found))}
    outcome.fits = _stacked(factored, budget, prune, workers)
    dense = {name: found for name, found in updates.items() if name not in factored}
    if dense.keys() == {name.removesuffix("weight") + "bias" for name in factored}:
        outcome.others += [(name, _shift(found)) for name, found in dense.items()]
    elif dense:  # PEFT gives either every module a bias or none, so a few are saved whole.
        add_dense(outcome, dense, layout, stored, budget, workers)
    return outcome


def _is_lora(change: Change) -> bool:
    return isinstance(update := change.bound.update, LowRank) and update.magnitude is None


def _stacked(
    changes: Changes, budget: Budget | None, prune: Prune | None, workers: Workers
) -> dict[Place, Fit]:
    matrices = defaultdict(list)
    for name, found in changes.items():
        for change in found:
            matrices[Place(name, change.bound.place.expert)].append(change)

    def fit(place: Place) -> Fit:
        found = matrices[place]
        if prune is None:
            update = _stack(found, weighted=True)
            return truncate(update, budget) if budget else exact(update)
        each = [
            (by.weight, _stack([change for change in found if change.by is by], weighted=False))
            for by in dict.fromkeys(change.by for change in found)
        ]
        stacked = Budget(max(sum(update.rank for _, update in each), 1))
        result = approximate(Matrix.of(prune(place, each)), budget or stacked)
        return replace(result, update=replace(result.update, on_embedding=each[0][1].on_embedding))

    return dict(zip(matrices, workers.map(fit, matrices), strict=True))


def _stack(changes: list[Change], weighted: bool) -> LowRank:
    """``B1 A1 + B2 A2`` is ``[B1, B2] [A1; A2]``."""
    parts = [
        replace(c.bound, update=replace(u, scale=u.scale * (c.by.weight if weighted else 1)))
        for c in changes
        if isinstance(u := c.bound.update, LowRank)
    ]
    first, update = changes[0], changes[0].bound.update
    assert isinstance(update, LowRank)
    parameter = first.by.binding.parameter(first.bound.place.parameter)
    if parameter.kind == "unknown":  # Only the factors say which way round it is.
        parameter = replace(parameter, shape=(len(update.up), update.down.shape[1]))
    with np.errstate(over="ignore", invalid="ignore"):
        stacked = whole(parts, parameter)
    if not np.isfinite(stacked.up).all():
        raise InputError(f"{first.bound.entry.module} overflows float32 at these weights.")
    return replace(stacked, on_embedding=update.on_embedding)


def _shift(changes: list[Change]) -> Shift:
    shifts = [(c.by.weight, u) for c in changes if isinstance(u := c.bound.update, Shift)]
    total = np.sum([w * u.scale * u.values.astype(np.float64) for w, u in shifts], axis=0)
    return Shift(total.astype(np.float32), 1.0)

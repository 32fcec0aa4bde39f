"""Compare two sets of a model's tensors: factors for the matrices, and which others changed."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate, pairwise

from adapterctl.adapters.updates import LowRank
from adapterctl.algebra.differences import Pair, Survey, survey
from adapterctl.algebra.fits import Budget, Fit, Stored
from adapterctl.algebra.sketching import approximate
from adapterctl.checkpoints.layout import Layout, Place
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.errors import InputError
from adapterctl.parallel import Workers


def factor(
    before: Stored,
    after: Stored,
    names: Collection[str],
    layout: Layout,
    budget: Budget,
    workers: Workers,
) -> dict[Place, Fit]:
    """Factors for each of the named matrices that changed, an expert at a time."""
    old, new = (_matrices(stored, names, layout) for stored in (before, after))
    sharing: dict[tuple[Tensor, ...], list[Place]] = defaultdict(list)  # Tied ones are done once.
    for place, parts in new.items():
        if place not in old:
            raise InputError(f"{place.parameter} is stored another way round in each model.")
        sharing[*old[place], *parts].append(place)
    workers.expect(sum(part.nbytes for first, *_ in sharing.values() for part in new[first]))

    def work(places: list[Place]) -> Fit | None:
        found = _survey(places[0].parameter, _pairs(old[places[0]], new[places[0]]), workers)
        return replace(approximate(found.matrix, budget), noise=found.noise) if found else None

    fits = zip(sharing.values(), workers.map(work, sharing.values()), strict=True)
    return {
        Place(place.parameter, place.expert): _oriented(fit, place, layout)
        for places, fit in fits
        for place in places
        if fit
    }


def changed(before: Stored, after: Stored, places: list[Place], workers: Workers) -> list[Place]:
    """Those of the places whose tensors differ, or are new."""

    def differs(place: Place) -> bool:
        old, new = before.get(place), after[place]
        if old is None or old.shape != new.shape:
            return True
        if not (old.is_numeric and new.is_numeric):
            return old.digest() != new.digest()
        if old.equals(new):
            return False
        workers.expect(new.nbytes)
        return _survey(place.parameter, [(old, new)], workers) is not None

    return [p for p, found in zip(places, workers.map(differs, places), strict=True) if found]


def _survey(name: str, pairs: list[Pair], workers: Workers) -> Survey | None:
    if unread := {tensor.dtype for pair in pairs for tensor in pair if not tensor.is_numeric}:
        raise InputError(f"{name} has the type {unread.pop()}, which is not a float type.")
    if (found := survey(pairs, workers)) and not math.isfinite(found.matrix.energy):
        raise InputError(f"{name} holds NaN or infinity.")
    return found


def _matrices(stored: Stored, names: Collection[str], layout: Layout) -> dict[Place, list[Tensor]]:
    """The tensors of each matrix, from the top, however the checkpoint divides or stacks them."""
    found = defaultdict(list)
    for place in sorted((p for p in stored if p.parameter in names), key=lambda p: p.part):
        tensor, matrix = stored[place], replace(place, part=0, parts=1)
        if place.expert is not None or not layout.parameters[place.parameter].experts:
            found[matrix].append(tensor)
            continue
        for expert in range(tensor.shape[0]):
            own = replace(tensor.rows(expert, expert + 1), shape=tensor.shape[1:])
            found[replace(matrix, expert=expert)].append(own)
    return found


def _pairs(before: list[Tensor], after: list[Tensor]) -> list[Pair]:
    """Where one is stored whole and the other in parts, cut the whole one to match."""
    finer = max(before, after, key=len)
    edges = list(pairwise(accumulate((part.shape[0] for part in finer), initial=0)))
    old, new = (
        parts if len(parts) == len(finer) else [parts[0].rows(*edge) for edge in edges]
        for parts in (before, after)
    )
    return list(zip(old, new, strict=True))


def _oriented(fit: Fit, place: Place, layout: Layout) -> Fit:
    """From the way round that the matrix is stored, to outputs by inputs."""
    parameter, update = layout.parameters[place.parameter], fit.update
    if parameter.is_transposed != place.flipped:
        update = LowRank(update.up.T, update.down.T, 1.0)
    return replace(fit, update=replace(update, on_embedding=parameter.kind == "embedding"))

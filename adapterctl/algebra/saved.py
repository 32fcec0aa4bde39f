"""What adapters save whole, and their trained tokens: when those clash, and their weighted sum."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from adapterctl.adapters.updates import Replacement, Rows
from adapterctl.algebra.fits import Stored
from adapterctl.checkpoints.layout import Layout, Place
from adapterctl.errors import InputError
from adapterctl.merging.changes import Change, step_for


def is_saved(change: Change) -> bool:
    return isinstance(change.bound.update, Replacement | Rows)


def clashes(changes: dict[str, list[Change]], layout: Layout) -> list[str]:
    """Where no one adapter can do what several do. ``changes`` are by parameter."""
    tied: dict[str, list[Change]] = defaultdict(list)
    for name, found in changes.items():
        tied[layout.ties.get(name, name)] += found
    return list(dict.fromkeys(problem for found in tied.values() for problem in _clashes(found)))


def _clashes(changes: list[Change]) -> Iterator[str]:
    # One expert speaks for all, and plain updates need only agree in shape with the first.
    distinct = list(
        {(c.by, c.bound.place.parameter, type(c.bound.update)): c for c in changes}.values()
    )
    for one in (distinct[0], *filter(is_saved, distinct)):
        name = one.bound.place.parameter
        for other in distinct:
            if other.by is not one.by and (reason := _clash(one, other, name)):
                labels = sorted(change.by.binding.adapter.label for change in (one, other))
                yield f"{name}: {' and '.join(labels)} {reason}."


def _clash(one: Change, other: Change, name: str) -> str | None:
    if len({change.by.binding.parameter(name).shape for change in (one, other)}) > 1:
        return "differ in its shape"
    is_same = other.bound.place.parameter == name
    match one.bound.update, other.bound.update:
        case Replacement() as mine, Replacement() as theirs:
            is_apart = mine.own_copy and theirs.own_copy and not is_same
            if not is_apart and not mine.tensor.equals(theirs.tensor):
                return "saved different values for it"
            return "saved it in different ways" if mine.own_copy != theirs.own_copy else None
        case Rows() as mine, Rows() as theirs:
            rows = dict(zip(theirs.indices, theirs.values, strict=True))
            for index, values in zip(mine.indices, mine.values, strict=True):
                if is_same and not np.array_equal(rows.get(index, values), values):
                    return f"both trained token {index}"
        case Replacement(own_copy=True), _ if is_same:
            return "both change it, and PEFT can't update a saved module"
        case Rows(), _:
            return "both change it, and PEFT can't mix trained tokens with that"
    return None


def summed(name: str, changes: list[Change], stored: Stored) -> Iterator[Replacement | Rows]:
    """As in a merge, each counts as its difference from the base, times its adapter's weight."""
    if not all(change.bound.place.is_whole for change in changes):
        raise InputError(f"{name} was saved in parts, which PEFT can't load.")
    updates = [change.bound.update for change in changes]
    if not stored:  # With no base, this is one adapter at weight 1.
        yield from (update for update in updates if isinstance(update, Replacement | Rows))
        return
    try:
        step = step_for(name, "F32", stored.get(Place(name)), Place(name), changes)
    except ValueError as fault:
        raise InputError(f"{name} {fault}.") from fault
    if copies := [update.own_copy for update in updates if isinstance(update, Replacement)]:
        yield Replacement(step.source, any(copies))
    if step.rows:
        indices, values = zip(*step.rows, strict=True)
        yield Rows(indices, np.stack(values))

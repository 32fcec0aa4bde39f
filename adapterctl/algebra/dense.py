"""Make LoRA of updates that are not low-rank, such as DoRA's and IA3's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from adapterctl.adapters.updates import Replacement
from adapterctl.algebra import comparing
from adapterctl.algebra.fits import Budget, Outcome, Stored
from adapterctl.checkpoints.layout import Layout, Place
from adapterctl.checkpoints.tensors import Reader, Tensor
from adapterctl.errors import InputError
from adapterctl.merging import stream
from adapterctl.merging.changes import Change, step_for
from adapterctl.merging.steps import Step
from adapterctl.parallel import Workers


def add_dense(
    outcome: Outcome,
    changes: dict[str, list[Change]],
    layout: Layout,
    stored: Stored,
    budget: Budget | None,
    workers: Workers,
) -> None:
    """Merge each tensor in float32, and factor what that changed."""
    replaced = {n: u for n, u in outcome.others if isinstance(u, Replacement) and n in changes}
    before = {place: tensor for place, tensor in stored.items() if place.parameter in changes}
    before |= {Place(name): update.tensor for name, update in replaced.items()}
    if absent := changes.keys() - {place.parameter for place in before}:
        raise InputError(f"{min(absent)} is updated, but the base does not store it.")
    after = {place: _merged(place, t, changes[place.parameter]) for place, t in before.items()}
    matrices = {name for name in changes if len(layout.parameters[name].shape) > 1}
    if matrices:
        assert budget is not None
        outcome.fits |= comparing.factor(before, after, matrices, layout, budget, workers)
    biases = {p.parameter: t.in_memory() for p, t in after.items() if p.parameter not in matrices}
    outcome.others = [(name, update) for name, update in outcome.others if name not in biases]
    outcome.others += [(name, Replacement(bias, False)) for name, bias in biases.items()]


def _merged(place: Place, tensor: Tensor, changes: list[Change]) -> Tensor:
    try:
        step = step_for(place.parameter, "F32", tensor, place, changes)
    except ValueError as fault:
        raise InputError(f"{place.parameter} {fault}.") from fault
    return Tensor("F32", tensor.shape, _Merged(step))


@dataclass(frozen=True, slots=True)
class _Merged:
    """A step's output, which is in memory only while it is being read."""

    step: Step

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        data = bytearray()
        done = stream.run(
            self.step, None, lambda b: data.extend(b.data), undo=False, hash_source=False
        )
        if done.problem:
            raise InputError(done.problem)
        with Tensor("F32", self.step.shape, np.frombuffer(data, np.uint8)).reader() as read:
            yield read

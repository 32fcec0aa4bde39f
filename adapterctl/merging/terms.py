"""Restate an update of a model's parameter as a term on one of the checkpoint's tensors."""

from dataclasses import replace

import numpy as np

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.updates import Gain, LowRank, Shift
from adapterctl.checkpoints.layout import Parameter, Place
from adapterctl.merging.steps import Origin, Term


def is_transposed(adapter: Adapter, update: LowRank | Gain, parameter: Parameter) -> bool:
    """Whether the parameter is (in, out). The module decides; failing that, the shapes do."""
    if parameter.kind != "unknown":
        return parameter.is_transposed
    rows, columns = parameter.matrix_shape
    if isinstance(update, LowRank) and update.on_embedding:
        return True
    if rows == columns:
        return bool(adapter.config.get("fan_in_fan_out"))
    if isinstance(update, Gain):
        return (len(update.factors) == rows) != (update.side == "out")
    return len(update.up) != rows


def term_for(
    adapter: Adapter, update: LowRank | Gain | Shift, at: Place, parameter: Parameter, stored: Place
) -> Term | None:
    """The part of the update at ``at`` that falls on the tensor at ``stored``, if any does.

    Raises ValueError when the update can't be confined to that part.
    """
    if stored.expert not in (None, at.expert):
        return None
    if isinstance(update, Shift) or len(parameter.shape) == 1:
        return _on_vector(update, at, stored)
    transposed = is_transposed(adapter, update, parameter)
    outputs, inputs = parameter.matrix_shape
    if transposed != parameter.is_transposed:
        outputs, inputs = inputs, outputs
    given, held = _share(at, outputs), _share(stored, outputs)
    start, stop = max(given.start, held.start), min(given.stop, held.stop)
    if start >= stop:
        return None
    term = _outputs_by_inputs(adapter, update, len(given), inputs)
    is_scaled = term.gain is not None or term.magnitude is not None
    if is_scaled and (given != held or stored.expert != at.expert):
        raise ValueError("scales only a part of a fused tensor, which only plain LoRA can update")
    if stop - start < len(given):
        term = replace(term, up=term.up[start - given.start : stop - given.start], origin=None)
    term = replace(term, row=start - held.start)
    if transposed != stored.flipped:
        term = transpose(term)
    slab = inputs if transposed != stored.flipped else len(held)
    before = at.expert * slab if at.expert is not None and stored.expert is None else 0
    return replace(term, row=term.row + before)


def _share(place: Place, outputs: int) -> range:
    size = outputs // place.parts
    return range(place.part * size, (place.part + 1) * size)


def _outputs_by_inputs(adapter: Adapter, update: LowRank | Gain, outputs: int, inputs: int) -> Term:
    if isinstance(update, Gain):
        up, down = np.zeros((outputs, 0), np.float32), np.zeros((0, inputs), np.float32)
        return Term(
            up, down, 1, gain=update.factors, per="row" if update.side == "out" else "column"
        )
    origin = Origin(adapter.digest, *update.keys, transposed=False) if update.keys else None
    return Term(update.up, update.down, update.scale, magnitude=update.magnitude, origin=origin)


def transpose(term: Term) -> Term:
    return replace(
        term,
        up=term.down.T,
        down=term.up.T,
        row=term.column,
        column=term.row,
        per="row" if term.per == "column" else "column",
        origin=term.origin and replace(term.origin, transposed=not term.origin.transposed),
    )


def _on_vector(update: LowRank | Gain | Shift, at: Place, stored: Place) -> Term:
    """A bias is a matrix of one row."""
    if at != stored or isinstance(update, LowRank):
        raise ValueError("is a bias that is stored fused with others, which can't be updated")
    if isinstance(update, Shift):
        return Term(np.ones((1, 1), np.float32), update.values[None], update.scale)
    empty = np.zeros((0, len(update.factors)), np.float32)
    return Term(np.zeros((1, 0), np.float32), empty, 1, gain=update.factors, per="column")

"""Several low-rank updates of one matrix, as one."""

import numpy as np

from adapterctl.adapters.binding import Bound
from adapterctl.adapters.updates import LowRank
from adapterctl.checkpoints.layout import Parameter


def whole(parts: list[Bound], parameter: Parameter) -> LowRank:
    """One update of a matrix, from those of its parts. Their ranks add up."""
    outputs, inputs = parameter.matrix_shape
    updates = [(p.place.part, p.update) for p in parts if isinstance(p.update, LowRank)]
    down = np.vstack([np.zeros((0, inputs), np.float32), *(update.down for _, update in updates)])
    up, start = np.zeros((outputs, len(down)), np.float32), 0
    for part, update in updates:
        rows = slice(part * len(update.up), (part + 1) * len(update.up))
        np.multiply(update.up, np.float32(update.scale), out=up[rows, start : start + update.rank])
        start += update.rank
    return LowRank(down, up, 1.0)

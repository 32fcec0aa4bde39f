"""Several low-rank updates of one matrix, as one."""

import numpy as np

from adapterctl.adapters.binding import Bound
from adapterctl.adapters.updates import LowRank
from adapterctl.checkpoints.layout import Parameter


def whole(parts: list[Bound], parameter: Parameter) -> LowRank:
    """One update of a matrix, from those of its parts. Their ranks add up."""
    outputs, inputs = parameter.matrix_shape
    downs, ups = [np.zeros((0, inputs), np.float32)], [np.zeros((outputs, 0), np.float32)]
    for part in parts:
        assert isinstance(part.update, LowRank)
        update = part.update.folded(part.update.rank)
        above = part.place.part * len(update.up)
        downs.append(update.down)
        ups.append(np.pad(update.up, ((above, outputs - above - len(update.up)), (0, 0))))
    return LowRank(np.vstack(downs), np.hstack(ups), 1.0)

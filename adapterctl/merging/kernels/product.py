"""The matrix product, summed in one fixed order.

BLAS sums in an order that depends on the processor and the thread count, so its last bits differ
between machines, and an undo made on one would fail on another. Here each element is a chain of
fused multiply-adds from rank 0 upwards, which IEEE 754 fixes to the bit.
"""

from typing import Any

import numpy as np

from adapterctl.merging.kernels.geometry import ROW_BLOCK
from adapterctl.merging.kernels.intrinsics import (
    FLOATS,
    INT,
    LANES,
    Pointer,
    entry_point,
    fma,
    load,
    spread,
    store,
)

_CACHED_FLOATS = 32_768  # Of `panels`, reused by every row before moving on.
_RANKS = 256  # At a time, so that those floats still fit however many adapters are stacked.


def multiply() -> Any:
    @entry_point(FLOATS, FLOATS, FLOATS, INT, INT, INT)
    def kernel(
        up: Pointer,  # (rows, rank), rows a multiple of ROW_BLOCK
        panels: Pointer,  # (width / LANES, rank, LANES): `down`, cut into strips of columns
        out: Pointer,  # (rows, width)
        rows: int,
        rank: int,
        width: int,
    ) -> int:
        span = max(_CACHED_FLOATS // (min(rank, _RANKS) * LANES), 1) * LANES
        for span_index in range((width + span - 1) // span):
            first = span_index * span
            for low in range(0, rank, _RANKS):
                for i in range(0, rows, ROW_BLOCK):
                    for j in range(first, min(first + span, width), LANES):
                        s0 = s1 = s2 = s3 = spread(np.float32(0))
                        if low:  # The chain goes on from where it was stored, which loses no bit.
                            s0 = load(out, i * width + j)
                            s1 = load(out, (i + 1) * width + j)
                            s2 = load(out, (i + 2) * width + j)
                            s3 = load(out, (i + 3) * width + j)
                        for k in range(low, min(low + _RANKS, rank)):
                            down = load(panels, j * rank + k * LANES)
                            s0 = fma(spread(up[i * rank + k]), down, s0)
                            s1 = fma(spread(up[(i + 1) * rank + k]), down, s1)
                            s2 = fma(spread(up[(i + 2) * rank + k]), down, s2)
                            s3 = fma(spread(up[(i + 3) * rank + k]), down, s3)
                        store(out, i * width + j, s0)
                        store(out, (i + 1) * width + j, s1)
                        store(out, (i + 2) * width + j, s2)
                        store(out, (i + 3) * width + j, s3)
        return 0

    return kernel

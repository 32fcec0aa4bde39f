"""Kernels over a tile of weights: merge, predict the base back, convert, measure.

The update of element (i, j) is ``product + (row_excess[i] + column_excess[j]) * weight``. The
second part is there only in the ``gained`` variants, for DoRA and IA3.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy import uint32 as u32

from adapterctl.merging.kernels.floats import FORMATS, dither
from adapterctl.merging.kernels.intrinsics import FLOATS, INT, Pointer, entry_point, tally

_EPSILONS = {"BF16": 2.0**-7, "F16": 2.0**-10, "F32": 2.0**-23}
_TILE = (FLOATS, FLOATS, FLOATS, INT, INT, INT, INT)


def merge(source: str, target: str, unbiased: bool, gained: bool) -> Any:
    base_format, merged_format = FORMATS[source], FORMATS[target]
    read = base_format.decode
    _, decode, encode, add, add_unbiased, _ = merged_format

    @entry_point(base_format.pointer, merged_format.pointer, *_TILE, FLOATS)
    def kernel(
        base: Pointer,  # (rows, columns)
        merged: Pointer,  # (rows, columns)
        product: Pointer,  # (rows, width)
        row_excess: Pointer,  # (rows,)
        column_excess: Pointer,  # (columns,)
        rows: int,
        columns: int,
        width: int,
        start: int,  # The tensor's seed plus the index of the tile's first element.
        sums: Pointer,  # (rows, 3): <moved, update>, |update|^2, |moved - update|^2
    ) -> int:
        for i in range(rows):
            along = wanted = missed = f32(0)
            excess = row_excess[i] if gained else f32(0)
            for j in range(columns):
                at = i * columns + j
                weight = read(base[at])
                update = product[i * width + j]
                if gained:
                    update += (excess + column_excess[j]) * weight
                if unbiased:
                    code = add_unbiased(weight, update, dither(u32(start), at))
                else:
                    code = encode(add(weight, update))
                merged[at] = code
                moved = decode(code) - weight
                along = tally(along, moved * update)
                wanted = tally(wanted, update * update)
                missed = tally(missed, (moved - update) * (moved - update))
            sums[3 * i], sums[3 * i + 1], sums[3 * i + 2] = along, wanted, missed
        return 0

    return kernel


def predict(source: str, target: str, unbiased: bool, gained: bool) -> Any:
    """The best guess at the base from the merged weights. Stored undo data depends on each bit."""
    merged_format, base_format = FORMATS[source], FORMATS[target]
    read, encode, add_unbiased = merged_format.decode, base_format.encode, base_format.add_unbiased

    epsilon = f32(_EPSILONS[source])

    @entry_point(merged_format.pointer, base_format.pointer, *_TILE)
    def kernel(
        merged: Pointer,
        base: Pointer,
        product: Pointer,
        row_excess: Pointer,
        column_excess: Pointer,
        rows: int,
        columns: int,
        width: int,
        start: int,
    ) -> int:
        for i in range(rows):
            excess = row_excess[i] if gained else f32(0)
            for j in range(columns):
                at = i * columns + j
                weight = read(merged[at])
                step = -product[i * width + j]
                if gained:
                    both = excess + column_excess[j]
                    step = (step - both * weight) / (f32(1) + both)
                if unbiased:
                    # The mirrored dither steps back down exactly where the merge stepped up.
                    code = add_unbiased(weight, step, u32(~dither(u32(start), at)))
                else:
                    code = encode(weight + step)
                # What is left within one step of nothing was most likely zero, as one in twelve
                # decoded 4-bit weights is. And processors disagree on a NaN's bits.
                left = abs(weight + step)
                base[at] = code if (left > abs(weight) * epsilon) & (left < f32(np.inf)) else u32(0)
        return 0

    return kernel


def convert(source: str, target: str) -> Any:
    read = FORMATS[source].decode
    _, decode, encode, _, _, nan = FORMATS[target]

    @entry_point(FORMATS[source].pointer, FORMATS[target].pointer, INT)
    def kernel(codes: Pointer, out: Pointer, count: int) -> int:
        """Returns how many finite values overflowed."""
        overflowed = 0
        for at in range(count):
            value = read(codes[at])
            code = encode(value) if value == value else u32(nan)
            out[at] = code
            overflowed += (abs(value) < f32(np.inf)) & (abs(decode(code)) == f32(np.inf))
        return overflowed

    return kernel


def square(source: str) -> Any:
    read = FORMATS[source].decode

    @entry_point(FORMATS[source].pointer, FLOATS, INT, INT, INT, FLOATS, FLOATS)
    def kernel(
        base: Pointer,
        product: Pointer,
        rows: int,
        columns: int,
        width: int,
        by_row: Pointer,  # (rows,): set to the sums of (weight + product)^2
        by_column: Pointer,  # (columns,): added to
    ) -> int:
        for i in range(rows):
            total = f32(0)
            for j in range(columns):
                value = read(base[i * columns + j]) + product[i * width + j]
                total = tally(total, value * value)
                by_column[j] += value * value
            by_row[i] = total
        return 0

    return kernel

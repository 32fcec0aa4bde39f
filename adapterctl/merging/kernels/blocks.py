"""Kernels over a run of a quantised matrix. Each block of elements shares a scale.

A run is ``count`` elements from element ``first`` of the flattened matrix, and may start and end
inside a block. Its own buffers start at the run; ``scales`` starts at the matrix.
"""

from typing import Any

import numpy as np
from numba import types
from numpy import float32 as f32
from numpy import uint32 as u32

from adapterctl.merging.kernels.floats import FORMATS, dither
from adapterctl.merging.kernels.intrinsics import (
    BYTES,
    FLOATS,
    INT,
    INTEGERS,
    Pointer,
    entry_point,
    helper,
    tally,
)
from adapterctl.merging.kernels.levels import FOUR_BIT

_WORDS = types.CPointer(types.uint32)
_RUN = (INT, INT, INT)  # first, count, block
_SUMMED_TOGETHER = 4096


@helper
def _blocks(first: int, count: int, block: int) -> range:
    return range(first // block, (first + count + block - 1) // block)


@helper
def _elements(index: int, first: int, count: int, block: int) -> range:
    return range(max(index * block - first, 0), min((index + 1) * block - first, count))


def unpack() -> Any:
    @entry_point(BYTES, INTEGERS, INT, INTEGERS)
    def kernel(codes: Pointer, pairs: Pointer, count: int, levels: Pointer) -> int:
        """``pairs`` has the two float32 levels that each byte stands for."""
        for at in range(count):
            levels[at] = pairs[codes[at]]
        return 0

    return kernel


def scale(dtype: str, int8: bool) -> Any:
    encode = FORMATS[dtype].encode

    @entry_point(
        types.CPointer(types.int8) if int8 else FLOATS, FLOATS, *_RUN, FORMATS[dtype].pointer
    )
    def kernel(
        levels: Pointer, scales: Pointer, first: int, count: int, block: int, out: Pointer
    ) -> int:
        for index in _blocks(first, count, block):
            factor = scales[index]
            for at in _elements(index, first, count, block):
                value = f32(levels[at]) * factor
                out[at] = encode(value * f32(1 / 127) if int8 else value)
        return 0

    return kernel


def largest(dtype: str) -> Any:
    read, bits = FORMATS[dtype].decode, FORMATS["F32"].encode

    @entry_point(FORMATS[dtype].pointer, _WORDS, *_RUN)
    def kernel(values: Pointer, scales: Pointer, first: int, count: int, block: int) -> int:
        """Raise each scale to its block's largest magnitude. Bits order as magnitudes, NaN last."""
        for index in _blocks(first, count, block):
            top = scales[index]
            for at in _elements(index, first, count, block):
                top = max(top, u32(bits(read(values[at])) & u32(0x7FFFFFFF)))
            scales[index] = top
        return 0

    return kernel


def encode(dtype: str, kind: str, unbiased: bool) -> Any:
    read, int8 = FORMATS[dtype].decode, kind == "int8"
    levels = np.sort(FOUR_BIT.get(kind, FOUR_BIT["nf4"]))
    # Unbiased rounding moves each threshold to a random point between its two levels.
    thresholds = levels[:-1].copy() if unbiased else (levels[:-1] + levels[1:]) / f32(2)
    gaps = np.diff(levels)

    @entry_point(FORMATS[dtype].pointer, FLOATS, *_RUN, INT, BYTES)
    def kernel(
        values: Pointer,
        scales: Pointer,
        first: int,
        count: int,
        block: int,
        start: int,
        out: Pointer,  # A byte each: the int8 code, or the level's rank from the lowest.
    ) -> int:
        for index in _blocks(first, count, block):
            factor = f32(1) / scales[index] if abs(scales[index]) > f32(1e-36) else f32(0)
            factor *= f32(127) if int8 else f32(1)
            for at in _elements(index, first, count, block):
                value = read(values[at]) * factor
                # Never so near 0 or 1 that float32's own error could move an unchanged weight.
                chance = f32(np.int32(u32(dither(u32(start), at) >> u32(18)) | u32(1))) * f32(
                    2.0**-14
                )
                if int8:
                    whole = np.floor(value + chance) if unbiased else np.rint(value)
                    out[at] = np.int32(min(max(whole, f32(-127)), f32(127)))
                else:
                    rank = np.int32(0)
                    for k in range(15):
                        moved = chance * gaps[k] if unbiased else f32(0)
                        rank = np.int32(rank + np.int32(value > thresholds[k] + moved))
                    out[at] = rank
        return 0

    return kernel


def pack(kind: str) -> Any:
    order = np.argsort(FOUR_BIT[kind], kind="stable").astype(np.uint8)
    ranked = kind == "nf4"

    @entry_point(BYTES, INT, INT, BYTES)
    def kernel(ranks: Pointer, first: int, count: int, codes: Pointer) -> int:
        """Two to a byte, the first in the high half. A last odd one is paired with a zero."""
        if not ranked:
            for at in range(count):
                ranks[at] = order[ranks[at]]
        odd, offset = first & 1, (first + 1) >> 1
        if odd:
            codes[offset - 1] = codes[offset - 1] & 0xF0 | ranks[0]
        for at in range((count - odd) >> 1):
            codes[offset + at] = ranks[odd + 2 * at] << 4 | ranks[odd + 2 * at + 1]
        if (count - odd) & 1:
            codes[(first + count) >> 1] = ranks[count - 1] << 4 | (7 if ranked else order[7])
        return 0

    return kernel


def compare(source: str, dtype: str) -> Any:
    read, (_, decode, encode, *_) = FORMATS[source].decode, FORMATS[dtype]

    @entry_point(
        FORMATS[source].pointer, FLOATS, FORMATS[dtype].pointer, INT, types.CPointer(types.float64)
    )
    def kernel(base: Pointer, ideal: Pointer, decoded: Pointer, count: int, sums: Pointer) -> int:
        """Add to the sums of `Retention`, for what the new codes really decode to."""
        for index in _blocks(0, count, _SUMMED_TOGETHER):
            along = wanted = missed = f32(0)
            for at in _elements(index, 0, count, _SUMMED_TOGETHER):
                weight = read(base[at])
                update = ideal[at] - weight
                moved = decode(decoded[at]) - decode(encode(weight))
                along = tally(along, moved * update)
                wanted = tally(wanted, update * update)
                missed = tally(missed, (moved - update) * (moved - update))
            sums[0], sums[1], sums[2] = sums[0] + along, sums[1] + wanted, sums[2] + missed
        return 0

    return kernel

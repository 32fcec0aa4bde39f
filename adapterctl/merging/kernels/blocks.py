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
from adapterctl.merging.kernels.geometry import STRIP
from adapterctl.merging.kernels.intrinsics import (
    BYTES,
    FLOATS,
    INT,
    INTEGERS,
    Pointer,
    entry_point,
    helper,
    pick,
    stack_floats,
    tally,
)
from adapterctl.merging.kernels.levels import FOUR_BIT

_WORDS = types.CPointer(types.uint32)
bits = FORMATS["F32"].encode
_RUN = (INT, INT, INT)  # first, count, block


@helper
def _blocks(first: int, count: int, block: int) -> range:
    return range(first // block, (first + count + block - 1) // block)


@helper
def _elements(index: int, first: int, count: int, block: int) -> range:
    return range(max(index * block - first, 0), min((index + 1) * block - first, count))


@helper
def _spread(scales: Pointer, first: int, count: int, block: int, each: Pointer) -> None:
    """A scale for each element. A block alone is too short a loop to vectorise well."""
    for index in _blocks(first, count, block):
        value = scales[index]
        for at in _elements(index, first, count, block):
            each[at] = value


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
    read = FORMATS[dtype].decode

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
    edges = levels[1:].copy() if unbiased else (levels[:-1] + levels[1:]) / f32(2)

    @helper
    def code(value: f32, chance: f32) -> np.integer:
        if int8:
            whole = np.floor(value + chance) if unbiased else np.rint(value)
            return np.int32(min(max(whole, f32(-127)), f32(127)))
        # A binary search, spelt as selections: a table look-up would not vectorise.
        first = edges[7]
        a = value > first
        second = pick(a, edges[11], edges[3])
        b = value > second
        third = pick(a, pick(b, edges[13], edges[9]), pick(b, edges[5], edges[1]))
        c = value > third
        upper = pick(b, pick(c, edges[14], edges[12]), pick(c, edges[10], edges[8]))
        lower = pick(b, pick(c, edges[6], edges[4]), pick(c, edges[2], edges[0]))
        fourth = pick(a, upper, lower)
        d = value > fourth
        rank = u32(u32(a) * u32(8) + u32(b) * u32(4) + u32(c) * u32(2) + u32(d))
        if not unbiased:
            return rank
        below = pick(d, fourth, pick(c, third, pick(b, second, pick(a, first, f32(-1)))))
        above = pick(d, pick(c, pick(b, pick(a, f32(np.inf), first), second), third), fourth)
        return u32(rank + u32(value > below + chance * (above - below)))

    @entry_point(FORMATS[dtype].pointer, FLOATS, *_RUN, INT, BYTES)
    def kernel(
        values: Pointer,
        reciprocals: Pointer,  # Of the scales.
        first: int,
        count: int,
        block: int,
        start: int,
        out: Pointer,  # A byte each: the int8 code, or the level's rank from the lowest.
    ) -> int:
        factors = stack_floats()
        for strip in _blocks(0, count, STRIP):
            done, length = strip * STRIP, min(count - strip * STRIP, STRIP)
            _spread(reciprocals, first + done, length, block, factors)
            for at in range(length):
                # Never so near 0 or 1 that float32's own error could move an unchanged weight.
                odd = u32(u32(dither(u32(start + done), at) >> u32(18)) | u32(1))
                chance = f32(np.int32(odd)) * f32(2.0**-14)
                out[done + at] = code(read(values[done + at]) * factors[at], chance)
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
        for index in _blocks(0, count, STRIP):
            along = wanted = missed = f32(0)
            for at in _elements(index, 0, count, STRIP):
                weight = read(base[at])
                update = ideal[at] - weight
                moved = decode(decoded[at]) - decode(encode(weight))
                along = tally(along, moved * update)
                wanted = tally(wanted, update * update)
                missed = tally(missed, (moved - update) * (moved - update))
            sums[0], sums[1], sums[2] = sums[0] + along, sums[1] + wanted, sums[2] + missed
        return 0

    return kernel

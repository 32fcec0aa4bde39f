"""Corrections: where a predicted tensor differs from the true one, and by how much.

Each is two LEB128 numbers: the elements skipped since the last one, and the difference of the
codes with its sign in the lowest bit. Most take two or three bytes.
"""

from typing import Any

from numba.cpython.unsafe.numbers import trailing_zeros

from adapterctl.merging.kernels.floats import FORMATS
from adapterctl.merging.kernels.geometry import MASK_BITS
from adapterctl.merging.kernels.intrinsics import (
    BYTES,
    INT,
    INTEGERS,
    Pointer,
    differing,
    entry_point,
    helper,
)

_CODES = {"U8": BYTES} | {dtype: found.pointer for dtype, found in FORMATS.items()}
_LONGEST_NUMBER = 8  # In bytes. Longer ones come only from damaged data.


@helper
def _put(stream: Pointer, at: int, number: int) -> int:
    while number >= 0x80:
        stream[at] = number & 0x7F | 0x80
        number >>= 7
        at += 1
    stream[at] = number
    return at + 1


@helper
def _get(stream: Pointer, at: int, end: int) -> tuple[int, int]:
    number = 0
    for index in range(min(_LONGEST_NUMBER, end - at)):
        number |= (stream[at + index] & 0x7F) << 7 * index
        if stream[at + index] < 0x80:
            return number, at + index + 1
    return number, end


def find(dtype: str) -> Any:
    codes = _CODES[dtype]

    @entry_point(codes, codes, INT, INT, INTEGERS, BYTES)
    def kernel(
        predicted: Pointer,
        actual: Pointer,
        count: int,
        first: int,
        state: Pointer,  # [the index after the last correction]
        stream: Pointer,
    ) -> int:
        """Returns the number of bytes written."""
        length, resume = 0, state[0]
        for block in range(0, count, MASK_BITS):
            if block + MASK_BITS <= count:
                mask = differing(predicted, actual, block)
            else:
                mask = 0
                for bit in range(count - block):
                    mask |= (predicted[block + bit] != actual[block + bit]) << bit
            while mask:
                at = block + trailing_zeros(mask)
                mask &= mask - 1
                difference = INT(actual[at]) - INT(predicted[at])
                length = _put(stream, length, first + at - resume)
                length = _put(stream, length, difference << 1 ^ difference >> 63)
                resume = first + at + 1
        state[0] = resume
        return length

    return kernel


def apply(dtype: str) -> Any:
    @entry_point(_CODES[dtype], INT, INT, INTEGERS, BYTES, INT)
    def kernel(
        predicted: Pointer,
        count: int,
        first: int,
        state: Pointer,  # [the index after the last correction, the bytes consumed]
        stream: Pointer,
        end: int,
    ) -> int:
        while state[1] < end:
            skipped, after = _get(stream, state[1], end)
            at = state[0] + skipped - first
            if not 0 <= at < count:
                break
            number, state[1] = _get(stream, after, end)
            predicted[at] = INT(predicted[at]) + (number >> 1 ^ -(number & 1))
            state[0] = first + at + 1
        return 0

    return kernel

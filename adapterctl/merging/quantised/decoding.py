"""Read a quantised matrix as the floats that bitsandbytes decodes it to."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from adapterctl.checkpoints import bitsandbytes as bnb
from adapterctl.checkpoints.bitsandbytes import Packed
from adapterctl.checkpoints.tensors import BITS, Bytes, Float32Array, Reader, Shape, Tensor
from adapterctl.errors import InputError
from adapterctl.merging.kernels.levels import FOUR_BIT
from adapterctl.merging.kernels.native import kernel
from adapterctl.merging.tiles import scratch

_AT_A_TIME = 1 << 17  # So that the unscaled levels are still in the cache when they are scaled.


def scales_of(packed: Packed) -> Float32Array:
    parts = packed.parts
    if packed.scheme.double:
        outer = np.repeat(parts[bnb.NESTED_SCALES].values(), bnb.NESTED_BLOCK_SIZE)[: packed.blocks]
        inner = parts[bnb.NESTED_LEVELS].values().take(parts[bnb.SCALES].bytes())
        scales: Float32Array = inner * outer + np.float32(packed.offset)
    else:
        scales = parts[bnb.ROW_SCALES if packed.scheme.kind == "int8" else bnb.SCALES].values()
    if not np.isfinite(scales).all():
        raise InputError("A quantised weight of the base has a scale that is NaN or infinity.")
    return np.ascontiguousarray(scales)


@functools.cache
def _pairs(kind: str) -> Float32Array:
    levels, byte = FOUR_BIT[kind].copy(), np.arange(256)
    if kind == "fp4":
        levels[8] = -0.0  # Its top bit is a sign, which the stored table leaves off this zero.
    return np.stack([levels[byte >> 4], levels[byte & 15]], axis=1)


def decode(
    packed: Packed, read: Reader, scales: Float32Array, dtype: str, out: Bytes, first: int
) -> None:
    """Fill ``out`` with elements from ``first`` on. ``read`` gives the codes."""
    int8, width = packed.scheme.kind == "int8", BITS[dtype] // 8
    for done in range(0, len(out) // width, _AT_A_TIME):
        at, count = first + done, min(len(out) // width - done, _AT_A_TIME)
        if int8:
            read(levels := scratch("codes", count), at)
        else:
            read(codes := scratch("codes", (at % 2 + count + 1) // 2), at // 2)
            levels = scratch("levels", 8 * len(codes))
            kernel("blocks.unpack")(codes, _pairs(packed.scheme.kind), len(codes), levels)
            levels = levels[4 * (at % 2) :]
        kernel("blocks.scale", dtype, int8)(
            levels, scales, at, count, packed.block, out[done * width :]
        )


@dataclass(frozen=True, slots=True)
class Decoded:
    """Where a tensor's bytes come from, when they are a quantised matrix's values."""

    packed: Callable[[], Packed]
    dtype: str

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        packed, width = self.packed(), BITS[self.dtype] // 8
        scales = scales_of(packed)
        with packed.parts[bnb.CODES].reader() as read:
            yield lambda out, start: decode(packed, read, scales, self.dtype, out, start // width)


@dataclass(frozen=True, slots=True)
class Transposed:
    """A matrix the other way round, for Conv1D. It takes the whole matrix in memory."""

    matrix: Tensor

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        codes = self.matrix.bytes().view(f"u{BITS[self.matrix.dtype] // 8}")
        data = np.ascontiguousarray(codes.reshape(self.matrix.shape).T).reshape(-1).view(np.uint8)
        with Tensor("U8", data.shape, data).reader() as read:
            yield read


def decoded(packed: Callable[[], Packed], shape: Shape, dtype: str) -> Tensor:
    return Tensor(dtype, shape, Decoded(packed, dtype))


def transposed(matrix: Tensor) -> Tensor:
    if isinstance(matrix.data, Transposed):
        return matrix.data.matrix
    return Tensor(matrix.dtype, matrix.shape[::-1], Transposed(matrix))

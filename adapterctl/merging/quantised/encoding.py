"""Quantise a matrix as bitsandbytes does, from runs of its values."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from adapterctl.checkpoints import bitsandbytes as bnb
from adapterctl.checkpoints.bitsandbytes import Packed, Scheme
from adapterctl.checkpoints.tensors import BITS, Bytes, Float32Array, Tensor
from adapterctl.errors import InputError
from adapterctl.merging.kernels import levels
from adapterctl.merging.kernels.native import kernel
from adapterctl.merging.tiles import scratch

_GRID = 65535

Run = tuple[int, int, Bytes]
"""The index of its first element, how many it has, and their bytes."""


def quantise(name: str, matrix: Tensor, scheme: Scheme) -> Packed:
    outline = Packed.outline(scheme, matrix.shape, matrix.dtype)
    # bitsandbytes casts to float16 on the way to int8.
    dtype = "F16" if scheme.kind == "int8" else matrix.dtype
    scales = largest(outline, _runs(matrix, dtype), dtype)
    if not np.isfinite(scales).all():
        raise InputError(f"{name} holds NaN or infinity in the base, so it can't be quantised.")
    encoder = Encoder(outline, scales, None)
    for run in _runs(matrix, dtype):
        encoder.add(run, dtype)
    return with_scales(encoder.result(), scales)


def _runs(matrix: Tensor, dtype: str) -> Iterator[Run]:
    first = 0
    for chunk in matrix.chunks():
        count = len(chunk) * 8 // BITS[matrix.dtype]
        values = chunk
        if dtype != matrix.dtype:
            values = scratch("cast", count * BITS[dtype] // 8)
            kernel("weights.convert", matrix.dtype, dtype)(chunk, values, count)
        yield first, count, values
        first += count


def largest(outline: Packed, runs: Iterable[Run], dtype: str) -> Float32Array:
    scales = np.zeros(outline.blocks, np.float32)
    for first, count, values in runs:
        kernel("blocks.largest", dtype)(values, scales, first, count, outline.block)
    return scales


class Encoder:
    """Turns runs of values, in order, into codes for the given scales."""

    def __init__(self, like: Packed, scales: Float32Array, seed: int | None) -> None:
        self._like, self._seed = like, seed
        self._factors = np.divide(1, scales, np.zeros_like(scales), where=np.abs(scales) > 1e-36)
        self._factors *= 127 if like.scheme.kind == "int8" else 1
        self.codes = np.zeros(like.parts[bnb.CODES].nbytes, np.uint8)

    def add(self, run: Run, dtype: str) -> None:
        (first, count, values), kind = run, self._like.scheme.kind
        out = self.codes[first:] if kind == "int8" else scratch("ranks", count)
        encode = kernel("blocks.encode", dtype, kind, self._seed is not None)
        start = ((self._seed or 0) + first) & 0xFFFFFFFF
        encode(values, self._factors, first, count, self._like.block, start, out)
        if kind != "int8":
            kernel("blocks.pack", kind)(out, first, count, self.codes)

    def result(self) -> Packed:
        return _with_parts(self._like, {bnb.CODES: self.codes})


def with_scales(like: Packed, scales: Float32Array) -> Packed:
    """``like`` with these scales. A stored matrix keeps its offset, and so its state's bytes."""
    scheme = like.scheme
    found: dict[str, np.ndarray] = {}
    if like.is_outline:
        like = replace(
            like,
            offset=float(np.float32(scales.sum(dtype=np.float64)) / np.float32(len(scales))),
            is_outline=False,
        )
        found[bnb.ROW_FORMAT] = np.zeros(1, np.uint8)
        if scheme.kind != "int8":
            found[bnb.LEVELS] = levels.FOUR_BIT[scheme.kind]
            found[bnb.STATE + scheme.kind] = np.frombuffer(like.state(), np.uint8)
    if scheme.double:
        found[bnb.NESTED_LEVELS] = levels.nested()
        found[bnb.SCALES], found[bnb.NESTED_SCALES] = _nest(scales - np.float32(like.offset))
    else:
        found[bnb.ROW_SCALES if scheme.kind == "int8" else bnb.SCALES] = scales
    return _with_parts(like, found)


def _nest(scales: Float32Array) -> tuple[Bytes, Float32Array]:
    groups = math.ceil(len(scales) / bnb.NESTED_BLOCK_SIZE)
    padded = np.zeros((groups, bnb.NESTED_BLOCK_SIZE), np.float32)
    padded.reshape(-1)[: len(scales)] = scales
    outer = np.abs(padded).max(axis=1)
    unit = padded * (np.float32(1) / np.maximum(outer, np.float32(1e-36)))[:, None]
    points = (unit.reshape(-1)[: len(scales)] + 1) * np.float32(_GRID / 2) + np.float32(0.5)
    return _nearest_nested().take(points.astype(np.int32), mode="clip"), outer


@functools.cache
def _nearest_nested() -> Bytes:
    """The nearest level to each point of a grid from -1 to 1, which bitsandbytes snaps to first."""
    points = 2 * np.arange(_GRID + 1, dtype=np.float32) / np.float32(_GRID) - 1
    table = levels.nested()
    return np.searchsorted((table[:-1] + table[1:]) / np.float32(2), points).astype(np.uint8)


def _with_parts(like: Packed, found: dict[str, np.ndarray]) -> Packed:
    parts = {
        part: replace(tensor, data=found[part].view(np.uint8), offset=0)
        if part in found
        else tensor
        for part, tensor in like.parts.items()
    }
    return replace(like, parts=parts)

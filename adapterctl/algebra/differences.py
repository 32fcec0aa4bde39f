"""The difference of two stored matrices, a band of rows at a time, and the rounding in it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from adapterctl.algebra.sketching import Matrix, energy_of
from adapterctl.checkpoints.tensors import Float32Array, Reader, Tensor, byte_count
from adapterctl.merging.tiles import scratch
from adapterctl.parallel import Workers

_BAND_ELEMENTS = 1 << 19
_FEWEST_ROWS = 128  # Thinner bands make slow products.
_HELD_ELEMENTS = 1 << 25  # A larger matrix is read again for each pass, so memory stays flat.
_SAMPLED_ROWS = 16  # Of each band, to estimate the rounding.
_STEPS = {"BF16": (2.0**-7, 0.0), "F16": (2.0**-10, 2.0**-24), "F32": (2.0**-23, 0.0)}
"""The gap between neighbouring values: at 1, and at the least."""

Pair = tuple[Tensor, Tensor]
"""A tensor before and after. Several make one matrix, one below the other."""


@dataclass(frozen=True, slots=True)
class Survey:
    matrix: Matrix  # It may lie in this thread's buffer, until the next survey.
    noise: float  # The energy that rounding the later tensor put into the difference.


def survey(pairs: list[Pair], workers: Workers) -> Survey | None:
    """None when nothing changed but the type that the values are stored in."""
    pairs = [(_as_matrix(before), _as_matrix(after)) for before, after in pairs]
    rows, columns = sum(after.shape[0] for _, after in pairs), pairs[0][1].shape[1]
    is_held, dtype = rows * columns <= _HELD_ELEMENTS, pairs[0][1].dtype
    only_retyped = dtype != pairs[0][0].dtype
    energy, noise, held = 0.0, 0.0, []
    with np.errstate(all="ignore"):  # NaN and infinity show in the energy.
        for band, after in _bands(pairs, rows if is_held else 0, workers):
            energy += energy_of(band)
            noise += _noise(band, after, dtype)
            only_retyped = only_retyped and bool((abs(band) <= _steps(after, dtype) / 2).all())
            held += [band] * is_held
            workers.advance(byte_count(dtype, band.shape))
    if only_retyped or not energy:
        return None

    def bands() -> Iterator[Float32Array]:
        return iter(held) if is_held else (band for band, _ in _bands(pairs, 0, workers))

    return Survey(Matrix(columns, rows, energy, bands), min(noise, energy))


def _as_matrix(tensor: Tensor) -> Tensor:
    first, *rest = tensor.shape or (1,)
    return replace(tensor, shape=(first, math.prod(rest)))


def _bands(
    pairs: list[Pair], held_rows: int, workers: Workers
) -> Iterator[tuple[Float32Array, Float32Array]]:
    """Each band's difference, and its later values. Unless all are held, one overwrites another."""
    columns = pairs[0][1].shape[1]
    height = max(_BAND_ELEMENTS // max(columns, 1), _FEWEST_ROWS)
    room = (held_rows or height, columns)
    buffer, at = scratch("difference", byte_count("F32", room)).view(np.float32).reshape(room), 0
    for before, after in pairs:
        with before.reader() as earlier, after.reader() as later:
            for row in range(0, after.shape[0], height):
                workers.advance()
                old = _read(before, earlier, row, height, "before")
                new = _read(after, later, row, height, "after")
                yield np.subtract(new, old, out=buffer[at : at + len(new)]), new
                at += len(new) if held_rows else 0


def _read(tensor: Tensor, reader: Reader, row: int, height: int, purpose: str) -> Float32Array:
    band = tensor.rows(row, row + height)
    reader(codes := scratch(purpose, band.nbytes), tensor.rows(0, row).nbytes)
    return Tensor(band.dtype, band.shape, codes).values()


def _steps(values: Float32Array, dtype: str) -> Float32Array:
    """The gap from each value to the next one that its type has."""
    at_one, least = _STEPS.get(dtype, (0.0, 0.0))
    powers = (values.view(np.uint32) & 0x7F800000).view(np.float32)
    return (powers * np.float32(at_one)).clip(min=least)


def _noise(band: Float32Array, after: Float32Array, dtype: str) -> float:
    """Rounding moves a value by up to half a step either way: a variance of step² / 12.

    One that stayed where it was lost only its update, which is taken to be like its row's others.
    """
    sample = slice(None, None, max(len(band) // _SAMPLED_ROWS, 1))
    moved, variance = band[sample], _steps(after[sample], dtype) ** 2 / 12
    typical = np.mean(moved**2, axis=1, keepdims=True)
    variance = np.where(moved, variance, np.minimum(variance, typical))
    return float(variance.sum(dtype=np.float64)) * len(band) / len(moved)

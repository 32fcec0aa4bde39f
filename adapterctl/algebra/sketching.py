"""Randomised SVD of a dense matrix that is seen only as a stream of bands of rows.

Each pass takes a band through both ``Y = M V`` and ``Z = M.T Y`` while it is in the cache. Z is the
next basis V, and passes go on until one more would hardly lower the error.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from adapterctl.adapters.updates import LowRank
from adapterctl.algebra.fits import Budget, Fit, balanced
from adapterctl.checkpoints.tensors import Float32Array

_SPARE = 16  # Directions beyond the rank. They let the last of the wanted ones converge.
_SETTLED = 1e-3  # A pass that gains this share of the lost energy lowers the error by 0.05%.
_RESOLUTION = 1e-6  # Of energy, for sums in float32.


@dataclass(frozen=True, slots=True)
class Matrix:
    columns: int
    rows: int
    energy: float
    bands: Callable[[], Iterable[Float32Array]]  # From the top. One may overwrite the last.

    @classmethod
    def of(cls, values: Float32Array) -> "Matrix":
        return cls(values.shape[1], len(values), energy_of(values), lambda: [values])


def energy_of(band: Float32Array) -> float:
    return float(np.vecdot(band, band).sum(dtype=np.float64))


def approximate(matrix: Matrix, budget: Budget) -> Fit:
    random, limit = np.random.default_rng(0), min(matrix.rows, matrix.columns)
    rank = budget.rank or _SPARE
    width = min(rank + max(_SPARE, rank // 4), limit)
    basis, before = np.empty((matrix.columns, 0), np.float32), None
    while True:
        if more := width - basis.shape[1]:
            basis = np.hstack([basis, random.standard_normal((matrix.columns, more), np.float32)])
        basis = np.linalg.qr(basis).Q  # (columns, width)
        image, back = _multiply(matrix, basis)
        energies, rotation = np.linalg.eigh(image.T @ image)
        energies, rotation = np.maximum(energies[::-1], 0), rotation[:, ::-1]
        rank = budget.rank_for(energies, matrix.energy, _RESOLUTION)
        lost = matrix.energy - float(energies[:rank].sum())
        if before is None:
            before = energies
        elif rank + _SPARE > width and width < limit:  # An energy target needs more directions.
            width, before = min(2 * width, limit), None
        elif (energies - before)[:rank].sum() > _SETTLED * lost + _RESOLUTION * matrix.energy:
            before = energies
        else:
            break
        basis = back
    values, rotation = np.sqrt(energies[:rank]), rotation[:, :rank]
    update = balanced(image @ rotation, values, (basis @ rotation * values).T)
    if lost < 1000 * _RESOLUTION * matrix.energy:  # Too small to be had as a difference.
        lost = _residual(matrix, update)
    return Fit(update, matrix.energy, lost)


def _multiply(matrix: Matrix, basis: Float32Array) -> tuple[np.ndarray, Float32Array]:
    """``M V`` in float64, and ``M.T M V``."""
    image, back = np.empty((matrix.rows, basis.shape[1])), np.zeros_like(basis)
    row = 0
    for band in matrix.bands():
        image[row : (row := row + len(band))] = part = band @ basis
        back += band.T @ part
    return image, back


def _residual(matrix: Matrix, update: LowRank) -> float:
    lost, row = 0.0, 0
    for band in matrix.bands():
        missed = update.up[row : (row := row + len(band))] @ update.down
        lost += energy_of(np.subtract(band, missed, out=missed))
    return lost

"""The best lower rank of a low-rank update, found without forming a larger matrix."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from adapterctl.adapters.updates import LowRank
from adapterctl.algebra.fits import Budget, Fit, Float64Array, balanced

_RESOLUTION = 1e-13  # Of energy, for factors in float32.
_ROUNDING = 1e-15  # Of energy, for an eigenvalue in float64.
_CANCELLED = 1e-15  # Of its terms' sizes. A sum below this is only their rounding in float64.
_INDEPENDENT = 1e-2  # The least share of a column's length that the earlier columns leave over.


def exact(update: LowRank) -> Fit:
    if update.rank < min(len(update.up), update.down.shape[1]):
        return Fit(update, update.norm() ** 2)
    return Fit(update, float(np.linalg.norm(_dense(update))) ** 2)


def truncate(update: LowRank, budget: Budget) -> Fit:
    """With ``up = Q L`` and ``down.T = Q' R``, the update's singular values are those of L R.T."""
    if update.rank <= (budget.rank or 0) or not update.rank:
        return exact(update)
    up, down = _factors(update)  # (out, rank), (rank, in)
    left, right = _triangle(up), _triangle(down.T)
    core = left @ right.T
    if np.linalg.norm(core) < _CANCELLED * _before_cancelling(update):
        core[:] = 0
    energies, outer = np.linalg.eigh(core @ core.T)
    energies, outer = energies[::-1], outer[:, ::-1]
    total = float(np.sum(core**2))
    energies = np.where(energies > _ROUNDING * total, energies, 0)
    rank = budget.rank_for(energies, total, _RESOLUTION)
    values, outer = np.sqrt(energies[:rank]), outer[:, :rank]
    inner = core.T @ outer / np.where(values, values, np.inf)
    # Q outer S = up R.T inner, and likewise for the other side, so neither Q is ever formed.
    found = balanced(up @ (right.T @ inner), values, (outer.T @ left) @ down)
    found = replace(found, on_embedding=update.on_embedding)
    return Fit(found, total, float(energies[rank:].sum()))


def _before_cancelling(update: LowRank) -> float:
    """The summed norms of its terms of rank 1."""
    ups, downs = (np.einsum("ij,ij->j", f, f, dtype=np.float64) for f in (update.up, update.down.T))
    return abs(update.scale) * float(np.sqrt(ups * downs).sum())


def _dense(update: LowRank) -> Float64Array:
    return update.scale * (update.up.astype(np.float64) @ update.down)


def _factors(update: LowRank) -> tuple[Float64Array, Float64Array]:
    """Many adapters stack up to a rank beyond the matrix's sides. Then it is a factor itself."""
    outputs, inputs = len(update.up), update.down.shape[1]
    if update.rank < min(outputs, inputs):
        up = np.multiply(update.up, update.scale, dtype=np.float64)
        return up, update.down.astype(np.float64)
    dense = _dense(update)
    return (dense, np.eye(inputs)) if inputs <= outputs else (np.eye(outputs), dense)


def _triangle(factor: Float64Array) -> Float64Array:
    """The R of its QR decomposition. Cholesky gives it several times faster, but squares the
    rounding's weight, which shows where the columns nearly depend on each other."""
    gram = factor.T @ factor
    with suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(gram)
        if (lower.diagonal() > _INDEPENDENT * np.sqrt(gram.diagonal())).all():
            return np.asarray(lower.T, np.float64)
    return np.asarray(np.linalg.qr(factor, mode="r"))

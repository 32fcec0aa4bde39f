"""The best lower rank of a low-rank update, found without forming the update."""

from dataclasses import replace

import numpy as np

from adapterctl.adapters.updates import LowRank
from adapterctl.algebra.fits import Budget, Fit, balanced

_RESOLUTION = 1e-13  # Of energy, for factors in float32.


def truncate(update: LowRank, budget: Budget) -> Fit:
    """With ``up = Q L`` and ``down.T = Q' R``, the update's singular values are those of L R.T."""
    if update.rank <= (budget.rank or 0) or not update.rank:
        return Fit.exact(update)
    up = update.up.astype(np.float64) * update.scale  # (out, rank)
    down = update.down.astype(np.float64)  # (rank, in)
    left, right = (np.asarray(np.linalg.qr(factor, mode="r")) for factor in (up, down.T))
    outer, values, inner = np.linalg.svd(left @ right.T, full_matrices=False)
    energies = values**2
    total = float(energies.sum())
    rank = budget.rank_for(energies, total, _RESOLUTION)
    # Q outer S = up R.T inner.T, and likewise for the other side, so neither Q is ever formed.
    kept = np.where(energies > _RESOLUTION**2 * total, values, 0)[:rank]
    found = balanced(up @ (right.T @ inner[:rank].T), kept, (outer[:, :rank].T @ left) @ down)
    found = replace(found, on_embedding=update.on_embedding)
    return Fit(found, total, float(energies[rank:].sum()))

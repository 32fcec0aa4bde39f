"""How much rank an update may have, and how well that holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from adapterctl.adapters.updates import LowRank, Replacement, Rows, Shift
from adapterctl.checkpoints.layout import Place
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.errors import UsageError

Float64Array = NDArray[np.float64]
Stored = Mapping[Place, Tensor]
"""A model's tensors."""


@dataclass(frozen=True, slots=True)
class Budget:
    """One rank for every module, or the share of its own energy that each must keep."""

    rank: int | None = None
    energy: float | None = None

    def __post_init__(self) -> None:
        if (self.rank is None) == (self.energy is None):
            raise UsageError("Give either --rank or --energy.")
        if self.rank is not None and (type(self.rank) is not int or self.rank < 1):
            raise UsageError(f"The rank must be a whole number from 1 up, not {self.rank}.")
        if self.energy is not None and not 0 < self.energy <= 1:
            raise UsageError(f"The energy is a share, above 0 and up to 1, not {self.energy}.")

    def rank_for(self, energies: Float64Array, total: float, resolution: float) -> int:
        """How many of the squared singular values to keep. They come largest first.

        A share of ``total`` below ``resolution`` is the arithmetic's own error.
        """
        if self.energy is None:
            return min(self.rank or 1, len(energies))
        wanted = min(self.energy, 1 - resolution) * total
        return min(int(np.searchsorted(np.cumsum(energies), wanted)) + 1, len(energies))


@dataclass(frozen=True, slots=True)
class Fit:
    """Factors that stand for an update. An energy is a squared Frobenius norm."""

    update: LowRank
    energy: float  # Of the update that they stand for.
    lost: float = 0.0  # Of their difference from it.
    noise: float = 0.0  # The part of `energy` that is a checkpoint's rounding.


@dataclass(slots=True)
class Outcome:
    """A new adapter's updates, by the model's own names."""

    fits: dict[Place, Fit] = field(default_factory=dict)  # For a matrix, or for one expert's.
    others: list[tuple[str, Replacement | Rows | Shift]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def noise(self) -> float:
        """The share of the energy that is a checkpoint's rounding."""
        fits = self.fits.values()
        return sum(fit.noise for fit in fits) / (sum(fit.energy for fit in fits) or 1)


def balanced(up: Float64Array, values: Float64Array, down: Float64Array) -> LowRank:
    """``up @ diag(1 / values) @ down``, where both factors are singular vectors times ``values``.

    Each ends with the root of the singular values, which suits serving in half precision.
    """
    shrink = np.divide(1, np.sqrt(values), out=np.zeros_like(values), where=values > 0)
    return LowRank((shrink[:, None] * down).astype("f4"), (up * shrink).astype("f4"), 1.0)

"""TIES and DARE, as PEFT defines them, but holding one dense update at a time.

They act on the updates, never on each factor: an entry of A or B means nothing by itself, and the
product of summed factors is not the sum of the products.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from adapterctl.adapters.updates import LowRank
from adapterctl.checkpoints.layout import Place
from adapterctl.checkpoints.tensors import Float32Array
from adapterctl.documents import digest_of
from adapterctl.errors import UsageError

_Weighted = Iterable[tuple[float, Float32Array]]


@dataclass(frozen=True, slots=True)
class Pruning:
    method: str
    density: float  # The share of each update's entries that stay.
    seed: int

    @classmethod
    def of(cls, method: str, density: float | None, seed: int | None) -> Self | None:
        """From the user's options. None for the exact sum."""
        if method not in ("exact", "ties", "dare"):
            raise UsageError(f"The method must be exact, ties or dare, not {method!r}.")
        if seed is not None and method != "dare":
            raise UsageError("--seed goes with --method dare.")
        if density is not None and method == "exact":
            raise UsageError("--density goes with --method ties or dare.")
        if density is not None and not 0 < density <= 1:
            raise UsageError(f"The density is a share, above 0 and up to 1, not {density}.")
        return None if method == "exact" else cls(method, density or 0.5, seed or 0)

    def __call__(self, place: Place, updates: list[tuple[float, LowRank]]) -> Float32Array:
        """The dense result, from each adapter's weight and update."""
        # An update that is subtracted votes with the sign that it ends with.
        dense = ((abs(w), (u.up * np.float32(np.sign(w) * u.scale)) @ u.down) for w, u in updates)
        shape = len(updates[0][1].up), updates[0][1].down.shape[1]
        if self.method == "ties":
            return self._ties(dense, shape)
        # By name, so that the order in which threads get here does not count.
        seed = int(digest_of([self.seed, place.parameter, place.expert]), 16)
        return self._dare(dense, shape, np.random.default_rng(seed))

    def _ties(self, updates: _Weighted, shape: tuple[int, int]) -> Float32Array:
        """Both signs are summed, since the vote is not known until the end."""
        vote, sums = np.zeros(shape, np.float32), np.zeros((2, *shape), np.float32)
        voters = np.zeros_like(sums)
        for weight, update in updates:
            update *= self._largest(update)
            vote += update
            update *= weight
            for side, agrees in enumerate((update > 0, update < 0)):
                sums[side] += update * agrees
                voters[side] += agrees
        sums /= voters.clip(min=1, out=voters)
        return np.asarray(np.where(vote >= 0, sums[0], sums[1]), np.float32)

    def _largest(self, update: Float32Array) -> NDArray[np.bool_]:
        sizes, kept = np.abs(update), int(self.density * update.size)
        return sizes >= (np.partition(sizes, -kept, axis=None)[-kept] if kept else np.inf)

    def _dare(
        self, updates: _Weighted, shape: tuple[int, int], random: np.random.Generator
    ) -> Float32Array:
        total = np.zeros(shape, np.float32)
        for weight, update in updates:
            update *= random.random(shape, np.float32) < self.density
            total += np.float32(weight / self.density) * update
        return total

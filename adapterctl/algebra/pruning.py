"""TIES and DARE, with PEFT's own functions.

They act on the updates, never on each factor: an entry of A or B means nothing by itself, and the
product of summed factors is not the sum of the products.
"""

import threading
from dataclasses import dataclass
from typing import Self

import numpy as np

from adapterctl.adapters.updates import LowRank
from adapterctl.checkpoints.layout import Place
from adapterctl.checkpoints.tensors import Float32Array
from adapterctl.documents import digest_of
from adapterctl.errors import UsageError

_alone = threading.Lock()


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
        with _alone:  # They are slow to import, and their lazy modules are not safe for threads.
            import torch
            from peft.utils import merge_utils

        # An update that is subtracted votes with the sign that it ends with.
        dense = [
            torch.from_numpy((update.up * np.float32(np.sign(w) * update.scale)) @ update.down)
            for w, update in updates
        ]
        weights = torch.tensor([abs(weight) for weight, _ in updates])
        if self.method == "ties":
            return np.asarray(merge_utils.ties(dense, weights, self.density).numpy())
        with _alone, torch.random.fork_rng(devices=[]):  # PEFT draws from the global generator.
            # By name, so that the order in which threads get here does not count.
            seed = int(digest_of([self.seed, place.parameter, place.expert])[:15], 16)
            torch.default_generator.manual_seed(seed)
            return np.asarray(merge_utils.dare_linear(dense, weights, self.density).numpy())

"""One-sided confidence bounds on the difference between two models' scores on the same items."""

import bisect
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtri, stdtrit

from adapterctl.evaluation.scores import Series

RISK = 0.05
POWER = 0.8

_MOST_ITEMS = 10**9
_FEW_CHANGES = 30
# Damage falls on a few items, and a sample that misses them looks better, tighter and less skewed
# than the truth. So a pass allows for this much skewness, whatever the sample shows.
_LEAST_TAIL_OF_LOSSES = 2.5


@dataclass(frozen=True, slots=True)
class Gain(ABC):
    """How much better the candidate is. `-gain` is how much worse."""

    mean: float
    spread: float  # The standard deviation of the items' differences.
    items: int

    @abstractmethod
    def lower(self, risk: float) -> float:
        """The true gain is below this with a probability of at most ``risk``."""

    def upper(self, risk: float) -> float:
        return -(-self).lower(risk)

    def __neg__(self) -> Self:
        return replace(self, mean=-self.mean)

    def items_to_clear(self, threshold: float, risk: float) -> int | None:
        """How many items like these would put `lower` above ``threshold``, four times in five."""

        def clears(items: int) -> bool:
            bad_luck = ndtri(POWER) * self.spread / math.sqrt(items)
            return bool(replace(self, items=items).lower(risk) - bad_luck >= threshold)

        counts = range(self.items + 1, _MOST_ITEMS)
        at = bisect.bisect_left(counts, True, key=clears)
        return counts[at] if at < len(counts) else None


@dataclass(frozen=True, slots=True)
class Flips(Gain):
    """For right-or-wrong scores: Tango's score bound, with a correction for continuity.

    It takes the variance that the bound itself implies, so it has a width when no item flipped.
    """

    flipped: float  # The share of the items on which the two models differ.

    def lower(self, risk: float) -> float:
        z, lost = -ndtri(risk), (self.flipped - self.mean) / 2

        def is_rejected(gain: float) -> bool:
            # The likeliest share of lost items, were `gain` the truth, is a quadratic's root.
            b = (2 - self.mean) * gain - self.flipped
            likeliest = (math.sqrt(max(b * b + 8 * lost * gain * (1 - gain), 0)) - b) / 4
            variance = max(2 * likeliest + gain * (1 - gain), 0) / self.items
            return bool(self.mean - gain - 0.5 / self.items > z * math.sqrt(variance))

        low, high = -1.0, self.mean
        while high - low > 1e-12:
            middle = (low + high) / 2
            low, high = (middle, high) if is_rejected(middle) else (low, middle)
        return low


@dataclass(frozen=True, slots=True)
class Shift(Gain):
    """For continuous scores: Student's bound, widened by the Cornish-Fisher terms for skewness."""

    tail_below: float  # The skewness to allow for, toward losses and toward gains.
    tail_above: float
    unseen: float  # Where few items changed at all, the size of a change that none of them shows.

    def __neg__(self) -> Self:
        return replace(
            self, mean=-self.mean, tail_below=self.tail_above, tail_above=self.tail_below
        )

    def lower(self, risk: float) -> float:
        if self.items < 2:
            return -math.inf
        root, t = math.sqrt(self.items), -stdtrit(self.items - 1, risk)
        z, skew = -ndtri(risk), self.tail_below / root
        t += skew * (2 * z**2 + 1) / 6 + skew**2 * 5 * z * (4 * z**2 - 1) / 72
        return float(self.mean - t * self.spread / root + math.log(risk) * self.unseen / self.items)


def compare(baseline: Series, candidate: Series, sign: int = 1) -> Gain:
    """Their items are in the same order. ``sign`` is -1 where a lower score is better."""
    mean, items = sign * (candidate.score - baseline.score), len(baseline.values)
    changed = int(np.count_nonzero(candidate.values != baseline.values))
    if _is_binary(baseline) and _is_binary(candidate):
        return Flips(mean, math.sqrt(max(changed / items - mean**2, 0)), items, changed / items)
    deviations = sign * (candidate.influence - baseline.influence)
    size = float(np.abs(deviations).max()) or 1.0  # Perplexities can be too large to cube.
    scaled = deviations / size
    spread = math.sqrt(scaled @ scaled / max(items - 1, 1))
    skewness = float(np.mean((scaled / spread) ** 3)) if spread else 0.0
    unseen = 0.0
    if changed < min(_FEW_CHANGES, items / 2):
        unseen = float(np.abs([baseline.values, candidate.values]).max())
    tails = max(-skewness, _LEAST_TAIL_OF_LOSSES), max(skewness, 0)
    return Shift(mean, spread * size, items, *tails, unseen)


def _is_binary(series: Series) -> bool:
    plain = not series.exponential and np.all(series.weights == series.weights[0])
    return bool(plain and np.isin(series.values, (0, 1)).all())

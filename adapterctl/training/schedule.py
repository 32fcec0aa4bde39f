"""Which rows each step takes, and how far it moves. Both follow from the settings alone."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from adapterctl.training.settings import Settings
from adapterctl.training.tokens import Encoded

_WARM_UP = 0.05


@dataclass(frozen=True, slots=True)
class Schedule:
    settings: Settings
    data: Sequence[Encoded]
    replay: Sequence[Encoded]

    @property
    def rows_per_step(self) -> int:
        return self.settings.batch_size * self.settings.gradient_accumulation

    @property
    def _ratio(self) -> Fraction:
        return Fraction(self.settings.replay_ratio or 0).limit_denominator()

    @property
    def rows(self) -> int:
        """How many the run takes in all. Replay comes on top of the epochs."""
        if self.settings.steps:
            return self.settings.steps * self.rows_per_step
        own = max(round((self.settings.epochs or 1) * len(self.data)), 1)
        return math.floor(own / (1 - self._ratio))

    @property
    def replayed(self) -> int:
        return math.floor(self.rows * self._ratio)

    @property
    def steps(self) -> int:
        return math.ceil(self.rows / self.rows_per_step)

    def batches(self) -> Iterator[list[Encoded]]:
        """Each step's rows, with those from replay spread evenly among the rest."""
        seed, ratio = self.settings.seed, self._ratio
        data, replay = _shuffled(self.data, [seed, 0]), _shuffled(self.replay, [seed, 1])
        rows = (
            next(replay if math.floor((n + 1) * ratio) > math.floor(n * ratio) else data)
            for n in range(self.rows)
        )
        while batch := list(itertools.islice(rows, self.rows_per_step)):
            yield batch

    def learning_rate(self, step: int) -> float:
        """Up in a line, and down in a line. Steps count from 1, and none has a rate of zero."""
        warm = math.ceil(_WARM_UP * self.steps)
        share = min(step / warm, (self.steps + 1 - step) / (self.steps + 1 - warm))
        return share * (self.settings.learning_rate or 0)


def _shuffled(rows: Sequence[Encoded], seed: list[int]) -> Iterator[Encoded]:
    generator = np.random.default_rng(seed)
    while True:
        yield from (rows[n] for n in generator.permutation(len(rows)))

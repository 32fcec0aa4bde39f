"""How much of an update survives rounding, and which rounding to use."""

import math
from dataclasses import dataclass
from typing import Literal

from adapterctl.documents import digest_of

Rounding = Literal["nearest", "unbiased"]


@dataclass(frozen=True, slots=True)
class Retention:
    """Sums over elements, for the update D and the change that was really made, W' - W."""

    along: float = 0.0  # <W' - W, D>
    wanted: float = 0.0  # <D, D>
    missed: float = 0.0  # |W' - W - D|^2

    def __add__(self, other: "Retention") -> "Retention":
        return Retention(
            self.along + other.along, self.wanted + other.wanted, self.missed + other.missed
        )

    def __mul__(self, factor: float) -> "Retention":
        return Retention(self.along * factor, self.wanted * factor, self.missed * factor)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.along + self.wanted + self.missed)

    @property
    def kept(self) -> float | None:
        return self.along / self.wanted if self.wanted else None

    @property
    def error(self) -> float | None:
        return math.sqrt(self.missed / self.wanted) if self.wanted else None


def seed_for(adapters: list[str], tensor: str) -> int:
    """The dither's seed, from the adapters' digests and the tensor's name."""
    return int(digest_of([adapters, tensor])[:8], 16)

"""How one output tensor is made. Here every tensor is a matrix, the way round that it is stored."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import numpy as np

from adapterctl.checkpoints.tensors import Float32Array, Shape, Tensor, byte_count

MAX_RANK = 16_384
"""Of all the terms on one row, whose factors are held together."""


def stacked_rank(terms: Iterable[tuple[int, int, int]]) -> int:
    """The largest total rank on any row, from each term's first row, row count and rank."""
    changes = []
    for row, rows, rank in terms:
        changes += [(row, max(rank, 1)), (row + rows, -max(rank, 1))]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


@dataclass(frozen=True, slots=True)
class Origin:
    """The adapter's tensors that a term's factors are, so that undo need not store them again."""

    adapter: str  # Its digest.
    down: str
    up: str
    transposed: bool  # The term's `up` is then the adapter's `down`, transposed, and so on.


@dataclass(frozen=True, slots=True)
class Term:
    """Adds ``weight * (gain * (W + scale * up @ down) - W)``, from ``row`` and ``column`` on."""

    up: Float32Array  # (rows, rank)
    down: Float32Array  # (rank, columns)
    scale: float
    weight: float = 1.0
    row: int = 0
    column: int = 0
    gain: Float32Array | None = None  # One for each row or column. None means all ones.
    magnitude: Float32Array | None = None  # DoRA's norms, until `gains.resolve` makes them a gain.
    per: Literal["row", "column"] = "row"
    origin: Origin | None = None

    def equals(self, other: "Term") -> bool:
        names = ("scale", "weight", "row", "column", "up", "down", "gain", "magnitude")
        scaled = self.gain is not None or self.magnitude is not None
        return (not scaled or self.per == other.per) and all(
            np.array_equal(getattr(self, name), getattr(other, name)) for name in names
        )


@dataclass(frozen=True, slots=True)
class Rewrite:
    """Adds ``weight * (function(W) - W)``. It needs the whole tensor, and has no inverse."""

    function: Callable[[Float32Array], Float32Array]
    weight: float


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    dtype: str
    source: Tensor  # The base's tensor, or the adapter's replacement for it.
    base_name: str | None  # Set when `source` is the base's tensor that this one succeeds.
    terms: tuple[Term, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    rows: tuple[tuple[int, Float32Array], ...] = ()  # New values, by row. Never beside terms.
    modules: tuple[str, ...] = ()  # Those that it takes updates from, as the adapters name them.
    stacked: bool = False  # Its first dimension counts experts, whose rows follow one another.

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def nbytes(self) -> int:
        return byte_count(self.dtype, self.shape)

    @property
    def columns(self) -> int:
        flat = len(self.shape) < 2
        return max(math.prod(self.shape[0 if flat else 1 + self.stacked :]), 1)

    @property
    def is_updated(self) -> bool:
        return bool(self.terms or self.rewrites)

    @property
    def is_copy(self) -> bool:
        return self.dtype == self.source.dtype and not (self.is_updated or self.rows)

    def equals(self, other: "Step") -> bool:
        """Whether the two give the same values before rounding."""
        return (
            not (self.rewrites or other.rewrites)
            and (len(self.terms), len(self.rows)) == (len(other.terms), len(other.rows))
            and all(a.equals(b) for a, b in zip(self.terms, other.terms, strict=True))
            and all(
                a[0] == b[0] and np.array_equal(a[1], b[1])
                for a, b in zip(self.rows, other.rows, strict=True)
            )
            and self.source.equals(other.source)
        )

"""How each of a graph's weights is made from the model's parameters, and where its bytes lie."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from adapterctl.checkpoints.tensors import Shape, byte_count
from adapterctl.documents import Json

Array = NDArray[Any]

DATA = "model.onnx.data"
TYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2")}
BLOCK_SIZE = 32  # How many of a quantised matrix's inputs share a scale.
_ALIGNMENT = 4096  # So that a runtime can map each weight straight from the file.
_BAND_BYTES = 8 << 20  # Of each half of an expert whose rows are interleaved.


@dataclass(frozen=True, slots=True)
class Part:
    """A range of a parameter's first dimension. Experts' rows follow one another."""

    parameter: str
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Recipe:
    """Stack the parts and add ``shift``; then transpose, and quantise, if it says so."""

    dtype: str
    stacked: Shape  # Before any transposing.
    parts: tuple[Part, ...]
    transposed: bool = False
    shift: int = 0  # Gemma's norms multiply by one more than their weights.
    bits: int | None = None
    experts: int = 0  # The rows are so many matrices, each transposed or interleaved by itself.
    interleaved: bool = False  # The rows of the two halves, gate and up, take turns.

    @classmethod
    def whole(cls, parameter: str, values: Array) -> Self:
        part = Part(parameter, 0, len(np.atleast_1d(values)))
        return cls(dtype_of(values), values.shape, (part,))

    @classmethod
    def of_experts(cls, parameter: str, shape: Shape, dtype: str, **arrangement: Any) -> Self:
        experts, height, columns = shape
        part = Part(parameter, 0, experts * height)
        return cls(dtype, (part.stop, columns), (part,), experts=experts, **arrangement)

    @classmethod
    def restore(cls, known: Json) -> Self:
        parts = tuple(Part(**part) for part in known["parts"])
        return replace(cls(**known), stacked=tuple(known["stacked"]), parts=parts)

    @property
    def shape(self) -> Shape:
        each = (self.stacked[0] // self.experts, self.columns) if self.experts else self.stacked
        each = each[::-1] if self.transposed else each
        return (self.experts, *each) if self.experts else each

    @property
    def columns(self) -> int:
        return math.prod(self.stacked[1:])

    @property
    def tensors(self) -> list[tuple[str, Shape]]:
        """What it stores, one after the other: the values, or their codes and scales."""
        if not self.bits:
            return [(self.dtype, self.shape)]
        if self.experts:  # As QMoE takes them.
            *outer, inputs = self.shape
            codes, scales = inputs * self.bits // 8, inputs // BLOCK_SIZE
            return [("U8", (*outer, codes)), (self.dtype, (*outer, scales))]
        inputs, outputs = self.shape
        blocks = -(-inputs // BLOCK_SIZE)
        packed = (outputs, blocks, BLOCK_SIZE * self.bits // 8)
        return [("U8", packed), (self.dtype, (outputs, blocks))]

    @property
    def nbytes(self) -> int:
        return sum(byte_count(*tensor) for tensor in self.tensors)

    @property
    def padding(self) -> int:
        return -self.nbytes % _ALIGNMENT

    def matrices(self) -> Iterator[Self]:
        """Itself; or for experts, recipes of bounded size that make the same values in turn."""
        if not self.experts:
            yield self
            return
        name, height = self.parts[0].parameter, self.stacked[0] // self.experts
        # The quantiser takes (in, out), as MatMul does, and experts are (out, in).
        each = replace(self, experts=0, transposed=self.transposed != bool(self.bits))
        share = height // (1 + self.interleaved)
        band = max(_BAND_BYTES // (4 * self.columns), 1) if self.interleaved else share
        for first in range(0, self.stacked[0], height):
            for row in range(0, share, band):
                count, starts = min(band, share - row), range(first + row, first + height, share)
                parts = tuple(Part(name, start, start + count) for start in starts)
                yield replace(each, stacked=(count * len(parts), self.columns), parts=parts)

    def under(self, names: Mapping[str, str]) -> Self:
        """With some parameters taken from others."""
        parts = (replace(p, parameter=names.get(p.parameter, p.parameter)) for p in self.parts)
        return replace(self, parts=tuple(parts))


def dtype_of(values: Array) -> str:
    return next(name for name, kind in TYPES.items() if kind == values.dtype)


def offsets(recipes: Iterable[Recipe]) -> dict[Recipe, int]:
    """Where each starts in the data file. Equal recipes share their bytes."""
    found, end = {}, 0
    for recipe in dict.fromkeys(recipes):
        found[recipe], end = end, end + recipe.nbytes + recipe.padding
    return found

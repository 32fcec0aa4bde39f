"""Follow a recipe: stack, shift, interleave and transpose values, in bounded memory."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from adapterctl.exporters.onnx.weights.recipes import TYPES, Array, Recipe
from adapterctl.merging.tiles import scratch

Tiles = Callable[[Recipe], Iterator[Array]]
"""The rows of a recipe's parts, in order, some at a time."""

SLAB_BYTES = 64 << 20
_ROWS_AT_A_TIME = 16  # One cache line of each transposed row. More is up to three times slower.


def slabs(recipe: Recipe, tiles: Tiles) -> Iterator[Array]:
    """The stacked rows, as many at a time as fit, transposed if the recipe says so.

    Each slab overwrites the one before.
    """
    kind, columns = TYPES[recipe.dtype], recipe.columns
    total = sum(part.stop - part.start for part in recipe.parts)
    height = max(SLAB_BYTES // (columns * kind.itemsize), 1)
    stride = _ROWS_AT_A_TIME if recipe.transposed else height
    rest, source = np.empty((0, columns), kind), tiles(recipe)
    for first in range(0, total, height):
        count = min(height, total - first)
        flat = scratch("slab", count * columns * kind.itemsize).view(kind)
        slab = flat.reshape((columns, count) if recipe.transposed else (count, columns))
        rows, at = slab.T if recipe.transposed else slab, 0
        while at < count:
            rest = rest if len(rest) else next(source).reshape(-1, columns)
            taken = min(stride, len(rest), count - at)
            rows[at : at + taken], rest, at = rest[:taken], rest[taken:], at + taken
        if recipe.shift:
            slab += recipe.shift
        if recipe.interleaved:  # `Recipe.matrices` makes each such recipe fit one slab.
            rows[:] = rows.reshape(2, -1, columns).swapaxes(0, 1).reshape(count, columns)
        yield slab


def chunks(recipe: Recipe, tiles: Tiles, spill: Path | None = None) -> Iterator[Array]:
    """The weight's rows, in order. ``spill`` is where a large one may be transposed."""
    if recipe.experts:
        for matrix in recipe.matrices():
            yield from chunks(matrix, tiles, spill)
        return
    if not recipe.transposed or recipe.nbytes <= SLAB_BYTES:
        yield from slabs(recipe, tiles)
        return
    # Each slab holds some columns of every row, so the slabs wait in a file for a second pass.
    kind, (height, width) = TYPES[recipe.dtype], recipe.shape
    with tempfile.TemporaryFile(dir=spill) as file:
        widths = [
            file.write(slab.data) // (height * kind.itemsize) for slab in slabs(recipe, tiles)
        ]
        step = max(SLAB_BYTES // 8 // (width * kind.itemsize), 1)
        for first in range(0, height, step):
            count, at = min(step, height - first), 0
            band = scratch("slab", count * width * kind.itemsize).view(kind).reshape(count, width)
            for own in widths:
                file.seek((at * height + first * own) * kind.itemsize)
                file.readinto((piece := scratch("piece", count * own * kind.itemsize)).data)
                band[:, at : at + own], at = piece.view(kind).reshape(count, own), at + own
            yield band


def whole(recipe: Recipe, tiles: Tiles) -> Array:
    found = [slab.copy() for slab in slabs(recipe, tiles)]
    return np.concatenate(found, axis=int(recipe.transposed)).reshape(recipe.shape)

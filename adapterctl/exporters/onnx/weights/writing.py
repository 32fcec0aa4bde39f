"""Stream merged weights into the data file. No model is built."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from blake3 import blake3

from adapterctl.errors import InputError
from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.weights import arranging, quantising
from adapterctl.exporters.onnx.weights.recipes import (
    BLOCK_SIZE,
    DATA,
    TYPES,
    Array,
    Part,
    Recipe,
    offsets,
)
from adapterctl.merging import gains, stream
from adapterctl.merging.rounding import Retention, seed_for
from adapterctl.merging.steps import Step
from adapterctl.outputs.staging import Stage
from adapterctl.parallel import Workers

_MOST_THREADS = 4  # Each holds a slab, and they take turns to hash and write.


class Merger:
    """A model's values, as `arranging.Tiles`. ``dithered`` has the seeds of unbiased rounding."""

    def __init__(self, source: Source, dithered: Sequence[str] = ()) -> None:
        self.source, self._dithered = source, list(dithered)
        self.retention: dict[Recipe, Retention] = {}

    def __call__(self, recipe: Recipe) -> Iterator[Array]:
        self.retention[recipe] = Retention()
        for step, rows in self.source.pieces(recipe.parts):
            step = gains.resolve(replace(step, dtype=recipe.dtype))
            if self.source.is_flipped(step, recipe.parts[0].parameter):
                yield self._turned(recipe, step, rows)
            elif len(step.shape) > 1:
                yield from self._tiles(recipe, step, rows)
            else:  # To the merge, a vector is one row.
                yield from (v[rows.start : rows.stop] for v in self._tiles(recipe, step, range(1)))

    def _turned(self, recipe: Recipe, step: Step, rows: range) -> Array:
        """``rows`` are one expert's, and are columns in ``step``."""
        _, height, width = step.shape
        expert, first = divmod(rows.start, width)
        tiles = self._tiles(recipe, step, range(expert * height, (expert + 1) * height))
        wanted = [tile.reshape(-1, width)[:, first : first + len(rows)].copy() for tile in tiles]
        return np.concatenate(wanted).T

    def _tiles(self, recipe: Recipe, step: Step, rows: range) -> Iterator[Array]:
        seed = seed_for(self._dithered, step.name) if self._dithered and step.is_updated else None
        for _, base, merged, retention in stream.merged_tiles(step, seed, rows):
            if not retention.is_finite:
                raise InputError(stream.diagnose(step, base, "float32"))
            self.retention[recipe] += retention
            yield merged.view(TYPES[recipe.dtype])


def write(merger: Merger, recipes: list[Recipe], stage: Stage, workers: Workers) -> None:
    """Workers make a weight each, and take turns to add it, so the file is hashed as it goes."""
    stored = list(offsets(recipes))
    size = sum(recipe.nbytes + recipe.padding for recipe in stored)
    pieces = [piece for recipe in stored for piece in _pieces(recipe)]
    turns = [threading.Event() for _ in range(len(pieces) + 1)]
    hasher = blake3()
    for bits in {recipe.bits for recipe in stored if recipe.bits}:
        quantising.quantiser(bits)  # Imported once, not by several threads together.

    def add(index: int) -> None:
        recipe, padding = pieces[index]
        try:
            if recipe.bits:
                chunks = quantising.chunks(recipe, merger)
            else:
                chunks = arranging.chunks(recipe, merger, stage.folder)
            first = next(chunks)  # Which is all of it, but for the very largest.
            turns[index].wait()
            for chunk in chain([first], chunks, [np.zeros(padding, np.uint8)]):
                data = chunk.reshape(-1).view(np.uint8)
                workers.advance(len(data))
                hasher.update(data.data)
                put(data)
        finally:
            turns[index].wait()
            turns[index + 1].set()

    def work(_: int) -> None:
        try:
            for index in waiting:
                add(index)
        finally:
            list(waiting)  # After an error, that leaves the others nothing to start on.

    waiting = iter(range(len(pieces)))
    workers.expect(size)
    turns[0].set()
    with stage.disk.stream(stage.disk.create(stage.path(DATA), size), 0) as put:
        list(workers.map(work, range(_MOST_THREADS)))
    stage.disk.finish()
    stage.digests[DATA] = hasher.hexdigest()


def _pieces(recipe: Recipe) -> list[tuple[Recipe, int]]:
    """What workers can make apart, each with the padding that follows it."""
    *most, last = [recipe] if recipe.bits else recipe.matrices()
    return [*((each, 0) for each in most), (last, recipe.padding)]


def retention(merger: Merger, base: Source) -> Retention:
    """What is left of the update in the weights that were made. Quantised ones are sampled."""
    total, exact, before = Retention(), Merger(merger.source), Merger(base)
    for recipe, found in sorted(merger.retention.items(), key=lambda item: str(item[0])):
        if not (recipe.bits and found.wanted):
            total += found
            continue
        for part in recipe.parts:
            count = min(BLOCK_SIZE, part.stop - part.start)
            rows = Part(part.parameter, part.start, part.start + count)
            sample = Recipe("F32", (count, recipe.columns), (rows,), recipe.transposed)
            after, plain = (arranging.whole(sample, each) for each in (exact, before))
            update, moved = after - plain, quantising.round_trip(after, recipe.bits) - plain
            sums = (moved * update, update**2, (moved - update) ** 2)
            share = (part.stop - part.start) / count
            total += Retention(*(float(s.sum(dtype=np.float64)) for s in sums)) * share
    return total

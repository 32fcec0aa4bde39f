"""Make one output tensor: read, add, round, check against the undo's prediction, write."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from blake3 import blake3

from adapterctl.checkpoints.tensors import FLOAT_NAMES, Bytes, Float32Array, Tensor
from adapterctl.merging import gains
from adapterctl.merging.corrections import Finder
from adapterctl.merging.kernels.native import kernel
from adapterctl.merging.rounding import Retention
from adapterctl.merging.steps import Step
from adapterctl.merging.tiles import Tile, has_gains, walk

_SAMPLE_ROWS = 8


@dataclass(frozen=True, slots=True)
class Outcome:
    step: Step  # With its gains resolved.
    seed: int | None  # None when it was rounded to nearest.
    retention: Retention
    source_digest: str | None
    corrections: bytes | None  # None when the base can't be predicted from the output.
    problem: str | None


def run(
    step: Step, seed: int | None, write: Callable[[Bytes], None], *, undo: bool, hash_source: bool
) -> Outcome:
    if step.is_copy:
        for chunk in step.source.chunks():
            write(chunk)
        return Outcome(step, None, Retention(), None, b"", None)
    step = gains.resolve(step)
    seed = seed if step.is_updated else None
    invertible = undo and step.base_name is not None and not step.rewrites
    finder = Finder(step, seed) if invertible else None
    hasher = blake3() if hash_source else None
    total, problem = Retention(), None
    for tile, base, merged, retention in merged_tiles(step, seed, range(_height(step))):
        total += retention
        if problem is None and not retention.is_finite:
            problem = diagnose(step, base)
        if hasher:
            hasher.update(base.data)
        if finder:
            finder.compare(tile, merged, base)
        write(merged)
    digest = hasher.hexdigest() if hasher else None
    return Outcome(step, seed, total, digest, finder.result() if finder else None, problem)


def sample(step: Step) -> Retention:
    """An estimate of what nearest rounding keeps, from a few rows in the tensor's middle."""
    rows, factor = sample_rows(_height(step))
    found = sum((item[3] for item in merged_tiles(step, None, rows)), Retention())
    return found * factor if found.is_finite else Retention()


def sample_rows(height: int) -> tuple[range, float]:
    """The rows to sample, and how many rows each one stands for."""
    count = min(_SAMPLE_ROWS, height)
    return range(start := (height - count) // 2, start + count), height / max(count, 1)


def _height(step: Step) -> int:
    return math.prod(step.shape) // step.columns


def merged_tiles(
    step: Step, seed: int | None, rows: range
) -> Iterator[tuple[Tile, Bytes, Bytes, Retention]]:
    source, target = step.source.dtype, step.dtype
    dense = _dense_update(step)
    if step.is_updated:
        merge = kernel("weights.merge", source, target, seed is not None, has_gains(step.terms))
    with step.source.reader() as reader:
        for tile in walk(step.terms, rows, step.columns):
            base, merged = tile.read(reader, "base", source), tile.buffer("merged", target)
            if dense is not None:
                tile.product[: tile.rows, : tile.columns] += dense[tile.row : tile.row + tile.rows]
            if step.is_updated:
                sums = np.empty((tile.rows, 3), np.float32)
                merge(base, merged, *tile.arguments(seed), sums)
                retention = Retention(*sums.sum(axis=0, dtype=np.float64).tolist())
            else:
                retention = _convert(step, tile, base, merged)
            yield tile, base, merged, retention


def _dense_update(step: Step) -> Float32Array | None:
    if not step.rewrites:
        return None
    before = step.source.values()
    parts = ((r.function(before) - before) * np.float32(r.weight) for r in step.rewrites)
    return sum(parts, np.zeros((), np.float32)).reshape(-1, step.columns)


def _convert(step: Step, tile: Tile, base: Bytes, merged: Bytes) -> Retention:
    """Change the type, and put in any trained rows. An overflow shows as an infinite error."""
    overflowed = kernel("weights.convert", step.source.dtype, step.dtype)(base, merged, tile.count)
    for index, values in step.rows:
        if tile.row <= index < tile.row + tile.rows:
            row = merged.reshape(tile.rows, -1)[index - tile.row]
            overflowed += kernel("weights.convert", "F32", step.dtype)(values, row, tile.columns)
    return Retention(missed=math.inf if overflowed else 0.0)


def diagnose(step: Step, base: Bytes, wider: str = "bfloat16 or float32") -> str:
    """Why a tile did not come out finite. ``wider`` names the types to suggest."""
    weights = Tensor(step.source.dtype, (-1,), base).values()
    if step.is_updated and not np.isfinite(weights).all():
        return f"{step.name} holds NaN or infinity in the base."
    if any(term.gain is not None and not np.isfinite(term.gain).all() for term in step.terms):
        return f"{step.name} has a row of zeros, whose direction DoRA leaves undefined."
    advice = f" Pass --dtype {wider}." if step.dtype == "F16" else ""
    return f"{step.name} overflows {FLOAT_NAMES[step.dtype]} to infinity.{advice}"

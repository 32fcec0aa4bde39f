"""Predict the base from merged weights, and record or apply the corrections to that guess.

Subtracting the update misses where rounding lost low bits: under 1% of elements for a typical
update. The prediction is the same on every machine, so the misses are all that undo must store.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from adapterctl.checkpoints.tensors import CHUNK_BYTES, Bytes, Tensor
from adapterctl.merging.kernels.native import kernel
from adapterctl.merging.steps import Step, Term
from adapterctl.merging.tiles import Tile, has_gains, scratch, walk

_MOST_BYTES_EACH = 6  # One for the gap when every element is corrected, and five for 33 bits.


class _Predictor:
    def __init__(self, merged: str, base: str, terms: Sequence[Term], seed: int | None) -> None:
        self._base, self._seed = base, seed
        # A finer output holds the base almost exactly, and there is no step to mirror.
        mirrored = seed is not None and merged == base
        self._kernel = kernel("weights.predict", merged, base, mirrored, has_gains(terms))

    def __call__(self, tile: Tile, merged: Bytes) -> Bytes:
        predicted = tile.buffer("predicted", self._base)
        self._kernel(merged, predicted, *tile.arguments(self._seed))
        return predicted


class _Differences:
    """The corrections from a guess to the truth, given in runs that follow one another."""

    def __init__(self, dtype: str) -> None:
        self._find = kernel("corrections.find", dtype)
        self._state = np.zeros(1, np.int64)
        self._found: list[bytes] = []

    def add(self, guess: Bytes, truth: Bytes, first: int, count: int) -> None:
        stream = scratch("corrections", count * _MOST_BYTES_EACH + 16)
        length = self._find(guess, truth, count, first, self._state, stream)
        self._found.append(stream[:length].tobytes())

    def result(self) -> bytes:
        return b"".join(self._found)


class Finder(_Differences):
    """Collects one tensor's corrections as its tiles go by."""

    def __init__(self, step: Step, seed: int | None) -> None:
        super().__init__(step.source.dtype)
        self._predict = _Predictor(step.dtype, step.source.dtype, step.terms, seed)

    def compare(self, tile: Tile, merged: Bytes, base: Bytes) -> None:
        self.add(self._predict(tile, merged), base, tile.first, tile.count)


def restore(
    merged: Tensor, dtype: str, columns: int, terms: Sequence[Term], seed: int | None, stream: Bytes
) -> Iterator[Bytes]:
    """The base tensor's bytes, a tile at a time."""
    predict = _Predictor(merged.dtype, dtype, terms, seed)
    apply = kernel("corrections.apply", dtype)
    state = np.zeros(2, np.int64)
    with merged.reader() as reader:
        for tile in walk(terms, range(math.prod(merged.shape) // columns), columns):
            predicted = predict(tile, tile.read(reader, "merged", merged.dtype))
            apply(predicted, tile.count, tile.first, state, stream, len(stream))
            yield predicted


def patch_between(merged: Bytes, base: Bytes) -> bytes:
    """The corrections that turn one run of bytes into another. Few of a weight's codes change."""
    found = _Differences("U8")
    for first in range(0, len(base), CHUNK_BYTES):
        found.add(merged[first:], base[first:], first, min(CHUNK_BYTES, len(base) - first))
    return found.result()


def patched(merged: Tensor, stream: Bytes) -> Iterator[Bytes]:
    apply, state, first = kernel("corrections.apply", "U8"), np.zeros(2, np.int64), 0
    for chunk in merged.chunks():
        apply(chunk, len(chunk), first, state, stream, len(stream))
        first += len(chunk)
        yield chunk

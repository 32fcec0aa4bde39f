"""Lay token sequences out for a forward pass: packed as a tree, or side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_MOST_EXTRA = 2048  # How far a pack may outgrow its width for the sake of a shared prefix.


@dataclass(frozen=True, slots=True)
class Batch:
    tokens: Indices  # (rows, width)
    places: dict[int, Indices]  # For each sequence, where its tokens lie in `tokens.flat`.
    branches: bool = False  # Whether it is a pack that needs its own positions and mask.

    @property
    def positions(self) -> Indices:
        """(width,), for a pack."""
        positions = np.zeros(self.tokens.shape[1], np.int64)
        for path in self.places.values():
            positions[path] = np.arange(len(path))
        return positions

    @property
    def visible(self) -> NDArray[np.bool_] | None:
        """(width, width): what each token attends to. A whole suite's would take gigabytes."""
        if not self.branches:
            return None
        # Sorted sequences lay the tree out depth first, so a token's descendants follow it.
        order = np.arange(self.tokens.shape[1])
        last = order.copy()
        for path in self.places.values():
            last[path] = np.maximum(last[path], path[-1])
        visible: NDArray[np.bool_] = (order <= order[:, None]) & (order[:, None] <= last)
        return visible


def packs(sequences: dict[int, list[int]], width: int) -> Iterator[Batch]:
    """One row to a batch, with no padding, in which a shared prefix appears once.

    Sorting puts each sequence next to the one that it shares most with. A prompt's choices then
    branch from the prompt, and prompts branch from a chat template's or few-shot preamble.
    """
    tokens: list[int] = []
    places: dict[int, Indices] = {}
    previous: list[int] = []
    path = np.zeros(0, np.int64)
    for number, sequence in sorted(sequences.items(), key=lambda entry: entry[1]):
        shared = _shared_length(previous, sequence)
        # A new pack would encode the prefix again, so the longer that is, the fuller this one gets.
        room = width + shared + min(2 * shared, _MOST_EXTRA)
        if tokens and len(tokens) + len(sequence) - shared > room:
            yield _pack(tokens, places)
            tokens, places, shared = [], {}, 0
        start = len(tokens)
        tokens += sequence[shared:]
        path = places[number] = np.concatenate([path[:shared], np.arange(start, len(tokens))])
        previous = sequence
    if tokens:
        yield _pack(tokens, places)


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _pack(tokens: list[int], places: dict[int, Indices]) -> Batch:
    return Batch(np.array([tokens]), places, max(map(len, places.values())) < len(tokens))


def rows(sequences: dict[int, list[int]], budget: int) -> Iterator[Batch]:
    """Sequences of like length, padded on the right, where a causal model never looks."""
    alike: dict[tuple[int, ...], list[int]] = {}  # One-token choices all have the same input.
    for number, sequence in sequences.items():
        alike.setdefault(tuple(sequence), []).append(number)
    waiting = sorted(alike, key=len)
    while waiting:
        width = len(waiting[-1])
        taken = [waiting.pop() for _ in range(min(max(budget // width, 1), len(waiting)))]
        tokens = np.array(
            [sequence + sequence[-1:] * (width - len(sequence)) for sequence in taken]
        )
        places = {
            number: row * width + np.arange(len(sequence))
            for row, sequence in enumerate(taken)
            for number in alike[sequence]
        }
        yield Batch(tokens, places)

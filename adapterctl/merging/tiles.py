"""Walk a tensor in cache-sized tiles, with the sum of its terms worked out for each."""

import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from adapterctl.checkpoints.tensors import BITS, Bytes, Float32Array, Reader
from adapterctl.merging.kernels.geometry import ROW_BLOCK
from adapterctl.merging.kernels.native import kernel
from adapterctl.merging.kernels.processor import lanes
from adapterctl.merging.steps import Term

TILE_ELEMENTS = 1 << 19

_buffers = threading.local()


def scratch(purpose: str, nbytes: int) -> Bytes:
    """This thread's reusable buffer. Fresh memory costs a page fault every 4 kB."""
    held: Bytes | None = getattr(_buffers, purpose, None)
    if held is None or len(held) < nbytes:
        held = np.empty(nbytes + 64, np.uint8)
        held = held[-held.ctypes.data % 64 :]  # Start on a cache line.
        setattr(_buffers, purpose, held)
    return held[:nbytes]


@dataclass(frozen=True, slots=True)
class Tile:
    row: int
    rows: int
    columns: int
    product: Float32Array  # (rows or more, width): the low-rank part of the update
    row_excess: Float32Array  # (rows,): by how much the gains exceed 1
    column_excess: Float32Array  # (columns,)

    @property
    def first(self) -> int:
        return self.row * self.columns

    @property
    def count(self) -> int:
        return self.rows * self.columns

    def buffer(self, purpose: str, dtype: str) -> Bytes:
        return scratch(purpose, self.count * BITS[dtype] // 8)

    def read(self, reader: Reader, purpose: str, dtype: str) -> Bytes:
        codes = self.buffer(purpose, dtype)
        reader(codes, self.first * BITS[dtype] // 8)
        return codes

    def arguments(self, seed: int | None) -> tuple[Float32Array | int, ...]:
        """What the merge and predict kernels take after their input and output."""
        start = ((seed or 0) + self.first) & 0xFFFFFFFF
        sizes = (self.rows, self.columns, self.product.shape[1], start)
        return (self.product, self.row_excess, self.column_excess, *sizes)


def has_gains(terms: Sequence[Term]) -> bool:
    return any(term.gain is not None for term in terms)


def walk(terms: Sequence[Term], rows: range, columns: int) -> Iterator[Tile]:
    """The tiles of ``rows``. Each one's product overwrites the one before."""
    multiply = kernel("product.multiply")
    width = _round_up(columns, lanes())
    height = _round_up(max(TILE_ELEMENTS // width, 1), ROW_BLOCK)
    for (start, stop), band in _bands(terms, rows):
        panels = _panels(band, width)
        rank = panels.shape[1]
        row_excess, column_excess = _excess(band, start, stop, columns)
        for row in range(start, stop, height):
            count = min(height, stop - row)
            up = _ups(band, row, count, rank)
            product = _matrix("product", len(up), width)
            multiply(up, panels, product, count, rank, width)
            yield Tile(row, count, columns, product, row_excess[row - start :], column_excess)


def _bands(terms: Sequence[Term], rows: range) -> Iterator[tuple[tuple[int, int], list[Term]]]:
    """Runs of rows that the same terms apply to, whose factors stack into one product."""
    inner = {edge for term in terms for edge in (term.row, term.row + len(term.up)) if edge in rows}
    edges = sorted(inner | {rows.start, rows.stop})
    bands: list[list[Term]] = [[] for _ in edges[1:]]
    for term in terms:
        for band in bands[
            bisect_left(edges, term.row) : bisect_left(edges, term.row + len(term.up))
        ]:
            band.append(term)
    return zip(pairwise(edges), bands, strict=True)


def _panels(band: list[Term], width: int) -> Float32Array:
    """Each term's `down` below the last, padded with zeros: (width / lanes, rank, lanes)."""
    rank = max(sum(len(term.down) for term in band), 1)
    panels = np.zeros((width // lanes(), rank, lanes()), np.float32)
    used = 0
    for term in band:
        down = term.down if term.gain is None or term.per == "row" else term.down * term.gain
        if after := width - down.shape[1]:
            down = np.pad(down, ((0, 0), (term.column, after - term.column)))
        strips = down.reshape(len(down), len(panels), lanes()).transpose(1, 0, 2)
        panels[:, used : (used := used + len(down))] = strips
    return panels


def _ups(band: list[Term], row: int, count: int, rank: int) -> Float32Array:
    """These rows of each term's `up`, scaled and side by side, padded with zeros."""
    up = _matrix("up", _round_up(count, ROW_BLOCK), rank)
    used = 0
    for term in band:
        own_rows = slice(row - term.row, row - term.row + count)
        own = up[:count, used : (used := used + len(term.down))]
        np.multiply(term.up[own_rows], np.float32(term.scale * term.weight), out=own)
        if term.gain is not None and term.per == "row":
            own *= term.gain[own_rows, None]
    up[count:] = up[:, used:] = 0
    return up


def _matrix(purpose: str, rows: int, columns: int) -> Float32Array:
    return scratch(purpose, rows * columns * 4).view(np.float32).reshape(rows, columns)


def _excess(
    band: list[Term], start: int, stop: int, columns: int
) -> tuple[Float32Array, Float32Array]:
    by_row, by_column = np.zeros(stop - start, np.float32), np.zeros(columns, np.float32)
    for term in band:
        if term.gain is not None:
            excess = (term.gain - np.float32(1)) * np.float32(term.weight)
            if term.per == "row":
                by_row += excess[start - term.row : stop - term.row]
            else:
                by_column += excess
    return by_row, by_column


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple

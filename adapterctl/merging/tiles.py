"""Walk a tensor in cache-sized tiles, with the sum of its terms worked out for each."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from adapterctl.checkpoints.tensors import BITS, Bytes, Float32Array, Reader
from adapterctl.merging.kernels.geometry import LANES, ROW_BLOCK
from adapterctl.merging.kernels.native import kernel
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
    width = _round_up(columns, LANES)
    height = _round_up(max(TILE_ELEMENTS // width, 1), ROW_BLOCK)
    product = scratch("product", height * width * 4).view(np.float32).reshape(height, width)
    edges = {edge for term in terms for edge in (term.row, term.row + len(term.up)) if edge in rows}
    # Between two edges the same terms apply, so their factors stack into one product.
    for start, stop in pairwise(sorted(edges | {rows.start, rows.stop})):
        band = [term for term in terms if term.row <= start < term.row + len(term.up)]
        up, panels = _stack(band, start, stop, width)
        row_excess, column_excess = _excess(band, start, stop, columns)
        for row in range(start, stop, height):
            count = min(height, stop - row)
            multiply(up[row - start :], panels, product, count, up.shape[1], width)
            yield Tile(row, count, columns, product, row_excess[row - start :], column_excess)


def _stack(
    band: list[Term], start: int, stop: int, width: int
) -> tuple[Float32Array, Float32Array]:
    """All the factors side by side, padded with zeros and laid out for the product kernel."""
    rank = max(sum(len(term.down) for term in band), 1)
    up = np.zeros((_round_up(stop - start, ROW_BLOCK), rank), np.float32)
    down = np.zeros((rank, width), np.float32)
    used = 0
    for term in band:
        own_rows = slice(start - term.row, stop - term.row)
        ranks = slice(used, used := used + len(term.down))
        own_up = up[: stop - start, ranks]
        own_down = down[ranks, term.column : term.column + term.down.shape[1]]
        np.multiply(term.up[own_rows], np.float32(term.scale * term.weight), out=own_up)
        own_down[:] = term.down
        if term.gain is not None and term.per == "row":
            own_up *= term.gain[own_rows, None]
        elif term.gain is not None:
            own_down *= term.gain
    return up, np.ascontiguousarray(down.reshape(rank, -1, LANES).transpose(1, 0, 2))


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

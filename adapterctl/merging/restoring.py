"""Read undo data, and give back each of the base's tensors and files.

The kernels trust the sizes that they are given. So all of the manifest is checked here first,
against the data and the merged tensors, before a byte is written.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from adapterctl.adapters import records
from adapterctl.checkpoints import headers
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.tensors import FLOAT_NAMES, Bytes, Shape, Tensor
from adapterctl.documents import MAX_DOCUMENT_BYTES
from adapterctl.errors import InputError, RefusedError
from adapterctl.merging import corrections, undo
from adapterctl.merging.steps import MAX_RANK, Origin, Term, stacked_rank
from adapterctl.outputs.receipts import check_names, read_record

_LARGEST_FLOAT = float(np.finfo(np.float32).max)

Maker = Callable[[], Iterator[Bytes]]
Parts = tuple[Tensor, Tensor, Tensor | None]
"""A term's `up` and `down` as they are stored, and its gain."""


class Restorer:
    def __init__(self, merged: Checkpoint) -> None:
        self._merged = merged
        self._path, self._data = merged.folder / undo.MANIFEST, merged.folder / undo.DATA
        self._adapters: dict[str, dict[str, Tensor]] = {}
        self.manifest = manifest = read_record(self._path, undo.Manifest, undo.FORMAT)
        check_names((*manifest.files, *manifest.headers), str(self._path))
        self._check_spans()
        self.files = {name: self._file(name, record) for name, record in manifest.files.items()}
        self.headers = {name: self._header(name, span) for name, span in manifest.headers.items()}
        shards = [headers.parse(header, self._data).tensors for header in self.headers.values()]
        self.tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
        """The base's tensors, for their types and shapes only."""
        self._require(len(self.tensors) == sum(map(len, shards)), "a tensor is in two shards")
        sources = [manifest.renamed.get(n, n) for n in self.tensors if n not in manifest.stored]
        self._require(len(set(sources)) == len(sources), "two tensors come from the same one")
        self._makers = {name: self._maker(name, wanted) for name, wanted in self.tensors.items()}

    def tensor(self, name: str) -> Iterator[Bytes]:
        return self._makers[name]()

    def _check_spans(self) -> None:
        """None may overlap another, so a small file can't stand for a huge one."""
        spans = [(0, 0), *sorted(self.manifest.spans()), (self._data.stat().st_size, 0)]
        apart = all(0 <= length <= end - start for (start, length), (end, _) in pairwise(spans))
        self._require(apart, f"its spans overlap, or lie outside {self._data.name}")

    def _file(self, name: str, record: undo.FileRecord) -> Tensor:
        if record.data is not None:
            return self._span(record.data)
        if not (path := self._merged.folder / name).is_file():
            raise RefusedError(f"{path} is missing, and the base's copy was not stored.")
        return Tensor.of_file(path)

    def _header(self, name: str, span: undo.Span) -> bytes:
        self._require(span[1] - 8 <= MAX_DOCUMENT_BYTES, f"the header of {name} is too large")
        raw = self._span(span).bytes().tobytes()
        declared = int.from_bytes(raw[:8], "little")
        self._require(declared == len(raw) - 8, f"the header of {name} has the wrong length")
        return raw

    def _maker(self, name: str, wanted: Tensor) -> Maker:
        if span := self.manifest.stored.get(name):
            self._require(span[1] == wanted.nbytes, f"{name} is stored with the wrong size")
            return self._span(span).chunks
        merged = self._merged.tensors.get(self.manifest.renamed.get(name, name))
        derived = self.manifest.derived.get(name)
        types = {wanted.dtype, merged.dtype} if merged else set()
        fitting = types <= FLOAT_NAMES.keys() if derived else len(types) == 1
        if not (merged and merged.shape == wanted.shape and fitting):
            raise RefusedError(f"{self._merged.label} no longer has {name} as the merge wrote it.")
        if derived:
            parts = self._parts_of(name, derived, wanted.shape)
            return partial(self._derive, merged, wanted.dtype, derived, parts)
        if patch := self.manifest.patched.get(name):
            return lambda: corrections.patched(merged, self._span(patch).bytes())
        return merged.chunks

    def _parts_of(self, name: str, derived: undo.Derived, shape: Shape) -> list[Parts]:
        columns = derived.columns
        widths = [max(math.prod(shape[axis:]), 1) for axis in ((1, 2) if shape[1:] else (0,))]
        self._require(columns in widths, f"{name} does not have {columns} columns")
        parts = [self._parts(name, t, math.prod(shape) // columns, columns) for t in derived.terms]
        each = zip(derived.terms, parts, strict=True)
        rank = stacked_rank((term.row, term.rows, up.shape[1]) for term, (up, _, _) in each)
        self._require(rank <= MAX_RANK, f"{name} has rank {rank:,}; the limit is {MAX_RANK:,}")
        return parts

    def _parts(self, name: str, term: undo.TermRecord, rows: int, columns: int) -> Parts:
        fault = f"a term does not fit {name}"
        self._require(0 <= term.row < term.row + term.rows <= rows, fault)
        self._require(0 <= term.column < term.column + term.columns <= columns, fault)
        self._require(max(abs(term.scale * term.weight), abs(term.weight)) < _LARGEST_FLOAT, fault)
        if isinstance(factors := term.factors, Origin):
            up, down = (self._saved(factors.adapter, key) for key in (factors.up, factors.down))
            sides = (term.columns, term.rows) if factors.transposed else (term.rows, term.columns)
            self._require((*up.shape, down.shape[1]) == (sides[0], down.shape[0], sides[1]), fault)
        else:
            up = self._floats(factors.up, (term.rows, factors.rank), fault)
            down = self._floats(factors.down, (factors.rank, term.columns), fault)
        if term.gain is None:
            return up, down, None
        self._require((term.rows, term.columns) == (rows, columns), fault)
        return up, down, self._floats(term.gain, (rows if term.per == "row" else columns,), fault)

    def _saved(self, adapter: str, key: str) -> Tensor:
        """A factor in the output's copy of an adapter, as a matrix."""
        if adapter not in self._adapters:
            path = self._merged.folder / records.tensors_name(adapter)
            self._require(adapter.isalnum() and path.is_file(), "it names an unknown adapter")
            self._adapters[adapter] = {
                key: replace(tensor, shape=(tensor.shape[0], math.prod(tensor.shape[1:])))
                for key, tensor in headers.read(path).tensors.items()
                if tensor.is_numeric and tensor.shape
            }
        self._require(key in self._adapters[adapter], f"its adapter has no {key}")
        return self._adapters[adapter][key]

    def _derive(
        self, merged: Tensor, dtype: str, derived: undo.Derived, parts: list[Parts]
    ) -> Iterator[Bytes]:
        values = {t: t.values() for t in {t for each in parts for t in each if t}}  # Each once.
        terms = []
        for term, (first, second, gain) in zip(derived.terms, parts, strict=True):
            up, down = values[first], values[second]
            if isinstance(term.factors, Origin) and term.factors.transposed:
                up, down = down.T, up.T
            place = (term.scale, term.weight, term.row, term.column)
            terms.append(Term(up, down, *place, gain=values[gain] if gain else None, per=term.per))
        stream = self._span(derived.corrections).bytes()
        return corrections.restore(merged, dtype, derived.columns, terms, derived.seed, stream)

    def _floats(self, span: undo.Span, shape: Shape, fault: str) -> Tensor:
        self._require(min(shape) >= 0 and span[1] == 4 * math.prod(shape), fault)
        return Tensor("F32", shape, self._data, span[0])

    def _span(self, span: undo.Span) -> Tensor:
        return Tensor("U8", (span[1],), self._data, span[0])

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise InputError(f"{self._path} is damaged: {fault}.")

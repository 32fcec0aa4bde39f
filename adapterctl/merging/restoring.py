"""Read undo data, and give back each of the base's tensors and files."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adapterctl.adapters import records
from adapterctl.checkpoints import files, headers
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.tensors import FLOAT_NAMES, Bytes, Float32Array, Shape, Tensor
from adapterctl.errors import InputError, RefusedError
from adapterctl.merging import corrections, undo
from adapterctl.merging.steps import Origin, Term
from adapterctl.outputs.receipts import read_record


class Restorer:
    def __init__(self, merged: Checkpoint) -> None:
        self._merged = merged
        self._data = merged.folder / undo.DATA
        self._size = self._data.stat().st_size
        self._adapters: dict[str, dict[str, Tensor]] = {}
        self.manifest = read_record(merged.folder / undo.MANIFEST, undo.Manifest, undo.FORMAT)
        self._require(all(map(files.stays_inside, (*self.manifest.files, *self.manifest.headers))))
        self.headers = {
            name: self._span(span).bytes().tobytes() for name, span in self.manifest.headers.items()
        }
        self.tensors = {
            name: tensor
            for header in self.headers.values()
            for name, tensor in headers.parse(header, self._data).tensors.items()
        }
        """The base's tensors, for their types and shapes only."""

    def file(self, name: str) -> Iterator[Bytes]:
        span = self.manifest.files[name].data
        if span is not None:
            return self._span(span).chunks()
        path = self._merged.folder / name
        if not path.is_file():
            raise RefusedError(f"{path} is missing, and the base's copy was not stored.")
        return Tensor.of_file(path).chunks()

    def tensor(self, name: str) -> Iterator[Bytes]:
        wanted = self.tensors[name]
        if span := self.manifest.stored.get(name):
            self._require(span[1] == wanted.nbytes)
            return self._span(span).chunks()
        merged = self._merged.tensors.get(self.manifest.renamed.get(name, name))
        derived = self.manifest.derived.get(name)
        if (
            not merged
            or merged.shape != wanted.shape
            or (not derived and merged.dtype != wanted.dtype)
        ):
            raise RefusedError(f"{self._merged.label} no longer has {name} as the merge wrote it.")
        if span := self.manifest.patched.get(name):
            return corrections.patched(merged, self._span(span).bytes())
        if derived is None:
            return merged.chunks()
        columns, count = derived.columns, math.prod(wanted.shape)
        self._require({merged.dtype, wanted.dtype} <= FLOAT_NAMES.keys())
        self._require(0 < columns <= max(count, 1) and count % columns == 0)
        terms = [self._term(record, count // columns, columns) for record in derived.terms]
        stream = self._span(derived.corrections).bytes()
        return corrections.restore(merged, wanted.dtype, columns, terms, derived.seed, stream)

    def _term(self, record: undo.TermRecord, rows: int, columns: int) -> Term:
        self._require(0 <= record.row <= rows - record.rows and record.rows >= 0)
        self._require(0 <= record.column <= columns - record.columns and record.columns >= 0)
        factors = record.factors
        if isinstance(factors, Origin):
            up, down = (self._saved(factors.adapter, key) for key in (factors.up, factors.down))
            up, down = (down.T, up.T) if factors.transposed else (up, down)
            self._require(up.shape == (record.rows, len(down)) and down.shape[1] == record.columns)
        else:
            up = self._array(factors.up, (record.rows, factors.rank))
            down = self._array(factors.down, (factors.rank, record.columns))
        gain = None
        if record.gain:
            self._require((record.rows, record.columns) == (rows, columns))
            gain = self._array(record.gain, (rows if record.per == "row" else columns,))
        place = (record.scale, record.weight, record.row, record.column)
        return Term(up, down, *place, gain=gain, per=record.per)

    def _saved(self, adapter: str, key: str) -> Float32Array:
        if adapter not in self._adapters:
            self._require(adapter.isalnum())
            path = Path(self._merged.folder, records.tensors_name(adapter))
            self._adapters[adapter] = headers.read(path).tensors
        tensor = self._adapters[adapter].get(key)
        self._require(tensor is not None and tensor.is_numeric and len(tensor.shape) > 1)
        assert tensor is not None
        return tensor.values().reshape(tensor.shape[0], -1)

    def _array(self, span: undo.Span, shape: Shape) -> Float32Array:
        self._require(min(shape) >= 0 and span[1] == 4 * math.prod(shape))
        return self._span(span).bytes().view(np.float32).reshape(shape)

    def _span(self, span: undo.Span) -> Tensor:
        self._require(min(span) >= 0 and sum(span) <= self._size)
        return Tensor("U8", (span[1],), self._data, span[0])

    def _require(self, holds: bool) -> None:
        if not holds:
            raise InputError(f"The undo data in {self._merged.label} is damaged.")

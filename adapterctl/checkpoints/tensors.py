"""A tensor's type, shape and bytes, wherever those lie."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from adapterctl.errors import InputError

Bytes = NDArray[np.uint8]
Float32Array = NDArray[np.float32]
Shape = tuple[int, ...]
Reader = Callable[[Bytes, int], None]
"""Fills a buffer with a tensor's bytes, from an offset into them."""

CHUNK_BYTES = 1 << 20
MAX_NAME_LENGTH = 1_000

FLOAT_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
"""The types that updates can be merged into, from the coarsest to the finest."""

FLOATS_BY_NAME = {name: dtype for dtype, name in FLOAT_NAMES.items()}

BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0"), 8),
    **dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("I16", "U16", "F16", "BF16"), 16),
    **dict.fromkeys(("I32", "U32", "F32"), 32),
    **dict.fromkeys(("I64", "U64", "F64", "C64"), 64),
}

_NUMPY_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "I32": "<i4", "I64": "<i8", "U8": "u1"}


def byte_count(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * BITS[dtype] // 8


def name_fault(name: str) -> str | None:
    if len(name) > MAX_NAME_LENGTH:
        return f"has a name of {len(name):,} characters; the limit is {MAX_NAME_LENGTH:,}"
    return None


class Computed(Protocol):
    """Bytes that are worked out as they are read."""

    def reader(self) -> AbstractContextManager[Reader]: ...


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    dtype: str
    shape: Shape
    data: Path | Bytes | Computed
    offset: int = 0  # Into `data`, unless that is in memory.

    @classmethod
    def of(cls, values: Float32Array) -> Self:
        flat = np.ascontiguousarray(values, np.float32).reshape(-1)
        return cls("F32", values.shape, flat.view(np.uint8))

    @classmethod
    def of_file(cls, path: Path) -> Self:
        return cls("U8", (path.stat().st_size,), path)

    @property
    def nbytes(self) -> int:
        return byte_count(self.dtype, self.shape)

    @property
    def is_numeric(self) -> bool:
        """Whether `values` can decode it."""
        return self.dtype == "BF16" or self.dtype in _NUMPY_TYPES

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        data = self.data
        if isinstance(data, np.ndarray):
            yield lambda buffer, start: np.copyto(buffer, data[start : start + len(buffer)])
            return
        if not isinstance(data, Path):
            with data.reader() as computed:
                yield lambda buffer, start: computed(buffer, self.offset + start)
            return
        with data.open("rb") as file:

            def read(buffer: Bytes, start: int) -> None:
                file.seek(self.offset + start)
                if file.readinto(buffer.data) < len(buffer):
                    raise InputError(f"{data} was cut short while it was being read.")

            yield read

    def chunks(self) -> Iterator[Bytes]:
        """The bytes, a piece at a time. Each piece overwrites the one before."""
        total = self.nbytes
        buffer = np.empty(min(total, CHUNK_BYTES), np.uint8)
        with self.reader() as read:
            for start in range(0, total, CHUNK_BYTES):
                chunk = buffer[: total - start]
                read(chunk, start)
                yield chunk

    def bytes(self) -> Bytes:
        if isinstance(self.data, np.ndarray):
            return self.data
        buffer = np.empty(self.nbytes, np.uint8)
        with self.reader() as read:
            read(buffer, 0)
        return buffer

    def in_memory(self) -> Self:
        return replace(self, data=self.bytes(), offset=0)

    def rows(self, start: int, stop: int) -> Self:
        stride = byte_count(self.dtype, self.shape[1:])
        stop = min(stop, self.shape[0])
        shape = (stop - start, *self.shape[1:])
        if not isinstance(self.data, np.ndarray):
            return replace(self, shape=shape, offset=self.offset + start * stride)
        return replace(self, shape=shape, data=self.data[start * stride : stop * stride])

    def equals(self, other: "Tensor") -> bool:
        """Whether the values are the same, whatever the types."""
        if self is other:
            return True
        if self.shape != other.shape or not (self.is_numeric and other.is_numeric):
            return False
        if not self.shape:
            return bool(self.values() == other.values())
        step = max(CHUNK_BYTES // max(math.prod(self.shape[1:]), 1), 1)
        return all(
            np.array_equal(self.rows(at, at + step).values(), other.rows(at, at + step).values())
            for at in range(0, self.shape[0], step)
        )

    def values(self) -> Float32Array:
        values: Float32Array
        if self.dtype == "BF16":
            values = np.left_shift(self.bytes().view("<u2"), 16, dtype=np.uint32).view(np.float32)
        else:
            values = self.bytes().view(_NUMPY_TYPES[self.dtype]).astype(np.float32, copy=False)
        return values.reshape(self.shape)

    def digest(self, advance: Callable[[int], None] = lambda nbytes: None) -> str:
        hasher = blake3()
        for chunk in [self.data] if isinstance(self.data, np.ndarray) else self.chunks():
            hasher.update(chunk.data)
            advance(len(chunk))
        return hasher.hexdigest()

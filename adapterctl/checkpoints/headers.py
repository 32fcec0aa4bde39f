"""The safetensors header: eight bytes of length, then JSON that places each tensor.

The safetensors library reads and writes whole tensors. Streaming needs their offsets.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from adapterctl.checkpoints.tensors import BITS, Shape, Tensor, byte_count, name_fault
from adapterctl.documents import MAX_DOCUMENT_BYTES, parse_object, refuse_lfs_pointer
from adapterctl.errors import InputError, size

_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_MAX_DIMENSIONS = 32
_MAX_ELEMENTS = 1 << 48


class Shaped(Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> Shape: ...


@dataclass(frozen=True, slots=True)
class Header:
    raw: bytes  # Everything before the first tensor.
    tensors: dict[str, Tensor]  # In the file's order.
    metadata: dict[str, str]

    @property
    def file_size(self) -> int:
        return len(self.raw) + sum(tensor.nbytes for tensor in self.tensors.values())


def read_raw(path: Path) -> bytes:
    """Everything before the first tensor."""
    actual = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        refuse_lfs_pointer(path, start)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
            raise InputError(f"{path} is not a safetensors file ({size(actual)}, with no header).")
        if length > MAX_DOCUMENT_BYTES:
            raise InputError(
                f"{path} claims a {size(length)} header; the limit is {size(MAX_DOCUMENT_BYTES)}."
            )
        if _LENGTH_BYTES + length > actual:
            raise InputError(f"{path} is truncated inside its header. Copy or download it again.")
        file.seek(0)
        return file.read(_LENGTH_BYTES + length)


def read(path: Path) -> Header:
    header, actual = parse(read_raw(path), path), path.stat().st_size
    if actual < header.file_size:
        raise InputError(
            f"{path} is truncated: it has {actual:,} of {header.file_size:,} bytes. "
            "Copy or download it again."
        )
    if actual > header.file_size:
        raise InputError(f"{path} has {actual - header.file_size:,} bytes after its last tensor.")
    return header


def parse(raw: bytes, path: Path) -> Header:
    """Check a header, and place its tensors in the file ``path``."""
    entries = parse_object(raw[_LENGTH_BYTES:], f"The header of {path}")
    metadata = entries.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise InputError(f"{path} has a damaged header: its {_METADATA} is not all text.")
    for name, entry in entries.items():
        if fault := _fault(entry) or name_fault(name):
            raise InputError(f"{path} has a damaged header: {name[:200]} {fault}.")
    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["data_offsets"][0] != end:
            raise InputError(f"{path} has a damaged header: a gap or overlap before {name}.")
        tensors[name] = Tensor(entry["dtype"], tuple(entry["shape"]), path, len(raw) + end)
        end = entry["data_offsets"][1]
    return Header(raw, tensors, metadata)


def _fault(entry: Any) -> str | None:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if len(
            shape
        ) <= _MAX_DIMENSIONS and all(
            type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end)
        ):
            if dtype not in BITS:
                return f"has the unknown type {dtype}"
            if end - start != byte_count(dtype, tuple(shape)):
                return f"has {end - start:,} bytes, which is wrong for {dtype} {shape}"
            if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
                return f"has the impossible shape {shape}"
            return None
    return "has no valid dtype, shape and data_offsets"


def build(tensors: Mapping[str, Shaped], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {_METADATA: {"format": "pt", **metadata}}
    end = 0
    # Wide types go first, so that every tensor starts on a multiple of its element size.
    for name, tensor in sorted(tensors.items(), key=lambda item: -BITS[item[1].dtype]):
        start, end = end, end + byte_count(tensor.dtype, tensor.shape)
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text

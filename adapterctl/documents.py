"""JSON documents: reading users' files within a size limit, writing ours, and digests."""

import contextlib
import hashlib
import io
import json
import tempfile
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from blake3 import blake3

from adapterctl.errors import InputError, size

Json = dict[str, Any]

MAX_DOCUMENT_BYTES = 100_000_000
MAX_DEPTH = 64  # The parser takes far more than copying or printing a value can.
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself.",
            hint="Run `git lfs pull` in its repository.",
        )


def read_document(path: Path) -> bytes:
    if (nbytes := path.stat().st_size) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is {size(nbytes)}; the limit is {size(MAX_DOCUMENT_BYTES)}.")
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    return data


def decode(data: bytes, where: Path) -> str:
    """A user's text, with every kind of line end as a newline."""
    try:
        return io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{where}, line {line}, is not UTF-8: {error.reason}.", hint="Save it as UTF-8."
        ) from error


def read_object(path: Path) -> Json:
    return parse_object(read_document(path), str(path))


def parse_object(data: bytes, where: str) -> Json:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise InputError(f"{where} must hold a JSON object, not a {type(value).__name__}.")
    if _is_too_deep(value):
        raise InputError(f"{where} is nested too deeply; the limit is {MAX_DEPTH} levels.")
    return value


def _is_too_deep(value: Json) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        members = chain.from_iterable(v.values() if type(v) is dict else v for v in level)
        level = [member for member in members if type(member) is dict or type(member) is list]
    return bool(level)


def render(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def digest_of(value: object) -> str:
    """The digest of a JSON value. Key order counts."""
    return blake3(json.dumps(value, separators=(",", ":")).encode()).hexdigest()


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]


@contextlib.contextmanager
def unpacked(files: Mapping[str, bytes]) -> Iterator[Path]:
    """A temporary folder with these files, for a library that reads only from disk."""
    with tempfile.TemporaryDirectory(prefix="adapterctl-") as folder:
        for name, data in files.items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        yield Path(folder)

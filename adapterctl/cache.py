"""Facts that are slow to work out and safe to lose, kept in the user's cache folder."""

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

from blake3 import blake3

from adapterctl.documents import digest_of
from adapterctl.paths import expanded


def folder(kind: str) -> Path:
    root = os.environ.get("ADAPTERCTL_CACHE")
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("adapterctl")
    return expanded(root) / kind


def _path(kind: str, key: object) -> Path:
    return folder(kind) / f"{digest_of(key)}.json"


def get(kind: str, key: object) -> Any:
    """The stored value, or None when there is none or it is damaged."""
    try:
        digest, value = json.loads(_path(kind, key).read_bytes())
        return value if digest == digest_of(value) else None
    except (OSError, ValueError, TypeError, RecursionError):
        return None


def put(kind: str, key: object, value: object) -> None:
    _write(_path(kind, key), json.dumps([digest_of(value), value]).encode())


def get_bytes(kind: str, digest: str) -> bytes | None:
    try:
        data = (folder(kind) / digest).read_bytes()
    except OSError:
        return None
    return data if blake3(data).hexdigest() == digest else None


def put_bytes(kind: str, data: bytes) -> str:
    """Keep what is too large for JSON. Returns the digest that `get_bytes` finds it by."""
    _write(folder(kind) / (digest := blake3(data).hexdigest()), data)
    return digest


def _write(path: Path, data: bytes) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError:  # A read-only or full cache costs time, never the result.
        with contextlib.suppress(OSError):
            partial.unlink()

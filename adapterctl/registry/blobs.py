"""Files known by their SHA-256, in a folder or in any store that fsspec reaches."""

import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from adapterctl.errors import AdapterctlError, InputError, install_hint
from adapterctl.outputs.disk import sync

MARKER = "adapterctl-store"
"""Names the store's database. It shows a writer that this is no empty mount point, too."""

_SHA256 = re.compile(r"[0-9a-f]{64}")
_CHUNK_BYTES = 1 << 20
_INCOMING = "incoming"
_ABANDONED_AFTER_SECONDS = 3600


class Blobs(Protocol):
    def put(self, source: Path) -> tuple[str, int]:
        """Store a file durably, in place of any damaged copy. Returns its SHA-256 and size."""

    def path(self, sha256: str) -> Path | None:
        """A local file that was just seen to have that hash, or None. It is only for reading."""

    def unchecked(self, sha256: str) -> Path | None:
        """A local file under that name, for a reader that checks its content in another way."""

    def size(self, sha256: str) -> int | None:
        """None when it is missing."""

    def is_intact(self, sha256: str) -> bool:
        """Whether the store's own copy has that hash."""

    def sizes(self) -> dict[str, int]: ...

    def delete(self, sha256: str) -> None: ...

    def sweep(self) -> int:
        """Delete the unfinished files of writers that died here. Returns their size."""

    def mark(self, owner: str) -> None: ...

    def owner(self) -> str | None:
        """What it was last marked with. None when it never was."""


def _name(sha256: str) -> str:
    if not _SHA256.fullmatch(sha256):
        raise InputError(f"The registry holds {sha256[:80]!r} in place of a hash.")
    return f"{sha256[:2]}/{sha256}"


def _hash(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, source: Path) -> tuple[str, int]:
        with source.open("rb") as file:
            return self.take(file)

    def take(self, source: BinaryIO) -> tuple[str, int]:
        """Hash while copying, so that the name is of the very bytes that were written."""
        self._root.mkdir(parents=True, exist_ok=True)
        partial, hasher, size = self._partial(), hashlib.sha256(), 0
        try:
            with partial.open("xb") as file:
                while chunk := source.read(_CHUNK_BYTES):
                    hasher.update(chunk)
                    size += file.write(chunk)
            target = self._root / _name(sha256 := hasher.hexdigest())
            if not self.is_intact(sha256):
                self._publish(partial, target)
        finally:
            partial.unlink(missing_ok=True)
        for folder in (target.parent, self._root):  # Even if another writer has just put it there.
            sync(folder)
        return sha256, size

    def _partial(self) -> Path:
        self._make(self._root / _INCOMING)
        return self._root / _INCOMING / uuid.uuid4().hex

    def _publish(self, partial: Path, target: Path) -> None:
        sync(partial)
        if os.name == "posix":  # Windows can neither replace nor delete a read-only file.
            partial.chmod(self._root.stat().st_mode & 0o444)
        self._make(target.parent)
        partial.replace(target)

    def _make(self, folder: Path) -> None:
        """As open as the store itself, so that one person's umask does not lock a team out."""
        with suppress(FileExistsError):
            folder.mkdir()
            with suppress(PermissionError):  # Some mounts have no modes.
                shutil.copymode(folder.parent, folder)

    def path(self, sha256: str) -> Path | None:
        return self._root / _name(sha256) if self.is_intact(sha256) else None

    def unchecked(self, sha256: str) -> Path | None:
        return None if self.size(sha256) is None else self._root / _name(sha256)

    def size(self, sha256: str) -> int | None:
        with suppress(FileNotFoundError):
            return (self._root / _name(sha256)).stat().st_size
        return None

    def is_intact(self, sha256: str) -> bool:
        with suppress(FileNotFoundError), (self._root / _name(sha256)).open("rb") as file:
            return _hash(file) == sha256
        return False

    def sizes(self) -> dict[str, int]:
        names = (path.name for path in self._root.glob("??/*") if _SHA256.fullmatch(path.name))
        return {name: size for name in names if (size := self.size(name)) is not None}

    def delete(self, sha256: str) -> None:
        (self._root / _name(sha256)).unlink(missing_ok=True)

    def sweep(self) -> int:
        freed = 0
        for path in self._root.glob(f"{_INCOMING}/*"):
            with suppress(FileNotFoundError):
                if time.time() - (stat := path.stat()).st_mtime > _ABANDONED_AFTER_SECONDS:
                    path.unlink()
                    freed += stat.st_size
        return freed

    def mark(self, owner: str) -> None:
        self._root.parent.mkdir(parents=True, exist_ok=True)
        self._make(self._root)
        (partial := self._partial()).write_bytes(owner.encode())
        self._publish(partial, self._root / MARKER)
        for path in (self._root, self._root.parent, self._root.parent.parent):
            sync(path)

    def owner(self) -> str | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self._root / MARKER).read_bytes().decode(errors="replace")
        return None


class Remote:
    """A store behind fsspec. Every file passes through a cache on this machine."""

    def __init__(self, url: str, options: dict[str, str], cache: Folder) -> None:
        import fsspec

        self._url, self.cache = url, cache
        try:
            # Other hosts change the store, so no listing may be remembered.
            self._system, self._root = fsspec.url_to_fs(url, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            hint = install_hint("s3") if url.startswith("s3:") else ""
            raise InputError(f"Can't open the store {url}: {error}.", hint=hint) from error

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (AdapterctlError, MemoryError):
            raise
        except Exception as error:  # Each of fsspec's back ends has its own.
            raise InputError(f"The store {self._url} failed: {error!r}.") from error

    def _key(self, sha256: str) -> str:
        return f"{self._root}/{_name(sha256)}"

    def put(self, source: Path) -> tuple[str, int]:
        sha256, size = self.cache.put(source)
        if not self.is_intact(sha256):
            with self._errors():
                self._system.makedirs(self._key(sha256).rpartition("/")[0], exist_ok=True)
                # gc on this machine may clear the cache's copy, so the source is what is sent.
                self._system.put_file(os.fspath(source), self._key(sha256))
        return sha256, size

    def path(self, sha256: str) -> Path | None:
        if found := self.cache.path(sha256):
            return found
        with self._errors(), suppress(FileNotFoundError), self._open(sha256) as file:
            self.cache.take(file)
        return self.cache.path(sha256)

    def unchecked(self, sha256: str) -> Path | None:
        return self.cache.unchecked(sha256)

    def _open(self, sha256: str) -> Any:
        return self._system.open(self._key(sha256), "rb")

    def size(self, sha256: str) -> int | None:
        with self._errors(), suppress(FileNotFoundError):  # `exists` may take an error for a no.
            return int(self._system.info(self._key(sha256))["size"])
        return None

    def is_intact(self, sha256: str) -> bool:
        with self._errors(), suppress(FileNotFoundError), self._open(sha256) as file:
            return _hash(file) == sha256
        return False

    def sizes(self) -> dict[str, int]:
        with self._errors():
            found = self._system.find(self._root, detail=True)
        named = ((key.rpartition("/")[2], info["size"]) for key, info in found.items())
        return {name: size for name, size in named if _SHA256.fullmatch(name)}

    def delete(self, sha256: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._system.rm_file(self._key(sha256))
        self.cache.delete(sha256)

    def sweep(self) -> int:
        for sha256 in self.cache.sizes().keys() - self.sizes().keys():
            self.cache.delete(sha256)
        return self.cache.sweep()

    def mark(self, owner: str) -> None:
        with self._errors():
            self._system.makedirs(self._root, exist_ok=True)
            self._system.pipe_file(f"{self._root}/{MARKER}", owner.encode())

    def owner(self) -> str | None:
        with self._errors(), suppress(FileNotFoundError):
            return str(self._system.cat_file(f"{self._root}/{MARKER}").decode(errors="replace"))
        return None

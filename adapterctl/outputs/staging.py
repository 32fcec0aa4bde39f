"""Build an output beside its destination, sync it, and rename it into place once.

For an output ``NAME``, the work goes in ``.NAME.adapterctl-new``, under the lock
``.NAME.adapterctl-lock``. The kernel drops the lock when its holder dies, so whoever gets it next
knows that what lies there is debris.
"""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from blake3 import blake3
from filelock import FileLock, Timeout

from adapterctl.checkpoints.tensors import Tensor
from adapterctl.errors import InputError
from adapterctl.outputs.destinations import (
    check_apart,
    check_movable,
    check_replaceable,
    check_space,
)
from adapterctl.outputs.disk import Disk, sync
from adapterctl.outputs.receipts import RECEIPT, Receipt, check_names, check_size

Content = bytes | Path | Iterator[bytes | memoryview]

_SUFFIXES = ("new", "old", "lock")
_SYNCS_AT_A_TIME = 16
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class StagedFile:
    """A file being written, whose digest goes to its stage when it is closed."""

    def __init__(self, stage: "Stage", name: str) -> None:
        self._stage, self._name = stage, name
        self._file = stage.path(name).open("xb")
        self._hasher = blake3()
        self.size = 0

    def write(self, chunk: bytes | memoryview) -> None:
        self._hasher.update(chunk)
        self.size += self._file.write(chunk)

    def close(self) -> None:
        if not self._file.closed:
            self._file.close()
            self._stage.digests[self._name] = self._hasher.hexdigest()


class Stage:
    """The folder that will become the output."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder = folder
        self.digests: dict[str, str] = {}  # Of every file but the shards.
        self.when_synced: list[Callable[[], None]] = []
        self.disk = cleanup.enter_context(closing(Disk()))
        self._cleanup = cleanup

    def path(self, name: str) -> Path:
        check_names([name], "The output")
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def open(self, name: str) -> StagedFile:
        return self._cleanup.enter_context(closing(StagedFile(self, name)))

    def put(self, name: str, content: Content) -> None:
        if isinstance(content, Path):
            content = (chunk.data for chunk in Tensor.of_file(content).chunks())
        with closing(StagedFile(self, name)) as file:
            for chunk in [content] if isinstance(content, bytes) else content:
                file.write(chunk)

    def put_large(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """As `put`, past the page cache. The file can't be read until the disk has finished."""
        hasher = blake3()
        with self.disk.append(self.path(name)) as write:
            for chunk in chunks:
                hasher.update(chunk)
                write(np.frombuffer(chunk, np.uint8))
        self.digests[name] = hasher.hexdigest()

    def seal(self, receipt: Receipt) -> None:
        check_size(rendered := receipt.render(), RECEIPT)
        with self.path(RECEIPT).open("xb") as file:
            file.write(rendered)


def check_destination(output: Path, inputs: Iterable[Path], needed: int, force: bool) -> None:
    """The checks that `staged` starts with, for a dry run."""
    check_apart(output, inputs)
    check_movable(output)
    check_replaceable(output, force)
    check_space(output, needed)


@contextmanager
def staged(output: Path, inputs: list[Path], needed: int, force: bool) -> Iterator[Stage]:
    target = Path(os.path.realpath(output))
    check_apart(output, inputs)
    check_movable(output)
    new, old, lock = (target.with_name(f".{target.name}.adapterctl-{s}") for s in _SUFFIXES)
    try:
        with _parents(target), _locked(lock, output):
            _clear_debris(target, new, old)
            check_destination(output, inputs, needed, force)
            try:
                _make_like(new, target)
                with ExitStack() as cleanup:
                    yield (stage := Stage(new, cleanup))
                    stage.disk.finish()
                _sync_tree(new)
                for action in stage.when_synced:
                    action()
                check_replaceable(output, force)  # It may have changed during the work.
                _publish(new, target, old)
            finally:
                _clear_debris(target, new, old)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise InputError(f"Could not write {output}: {error.strerror or error}{where}.") from error


@contextmanager
def _parents(target: Path) -> Iterator[None]:
    made = [parent for parent in target.parents if not parent.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for parent in made:
            with contextlib.suppress(OSError):  # Succeeds only when the work failed.
                parent.rmdir()


@contextmanager
def _locked(path: Path, output: Path) -> Iterator[None]:
    try:
        with FileLock(path, blocking=False):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()
    except Timeout as error:
        raise InputError(f"Another process is writing {output}.") from error


def _make_like(new: Path, target: Path) -> None:
    """A folder that the user made private stays so, from its first byte."""
    new.mkdir()
    if target.exists() and target.stat().st_mode != new.stat().st_mode:
        shutil.copymode(target, new)


def _clear_debris(target: Path, new: Path, old: Path) -> None:
    if old.exists() and new.exists() and not target.exists():  # Stopped between the two renames.
        old.rename(target)
    for folder in (old, new):
        if folder.exists():
            shutil.rmtree(folder)


def _publish(new: Path, target: Path, old: Path) -> None:
    if not (target.exists() and _exchange(new, target)):
        if target.exists():
            target.rename(old)
        new.rename(target)
    sync(target.parent)


def _exchange(left: Path, right: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    return bool(rename(_AT_FDCWD, bytes(left), _AT_FDCWD, bytes(right), _RENAME_EXCHANGE) == 0)


def _sync_tree(folder: Path) -> None:
    """Several at once, since the file system can then commit them together."""
    with ThreadPoolExecutor(_SYNCS_AT_A_TIME) as pool:
        list(pool.map(partial(sync, barrier=False), folder.rglob("*")))
    sync(folder)

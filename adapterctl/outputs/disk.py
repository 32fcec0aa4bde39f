"""Fill large files from many threads, in whole blocks, past the page cache where that is allowed.

A copy into the page cache takes a quarter of a merge's processor time, pushes the base out of
memory, and leaves the real writing for the final sync. Direct I/O avoids all three, but takes only
whole, aligned blocks. Tensors start anywhere, so a block that two of them share is put together
here and written when it is complete.
"""

import errno
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from adapterctl.checkpoints.tensors import Bytes

BLOCK = 4096
_BUFFER_BYTES = 4 << 20
_HUGE_PAGE = 2 << 20
_FLUSH_SECONDS = 0.01
_WRITERS = 16
_SPARE_BUFFERS = 20  # Beyond one for each stream, so that a pause of the disk stalls nobody.
_BINARY = getattr(os, "O_BINARY", 0)
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)


@dataclass(slots=True)
class _SharedBlock:
    data: Bytes = field(default_factory=lambda: np.zeros(BLOCK, np.uint8))
    filled: int = 0


@dataclass(slots=True)
class BlockFile:
    path: Path
    size: int
    flags: int = os.O_WRONLY | _BINARY
    # Writers to the page cache would only spin on the file's lock, so they take turns here.
    turn: AbstractContextManager[object] = field(default_factory=threading.Lock)
    shared: dict[int, _SharedBlock] = field(default_factory=dict)


class Disk:
    """Writes in the background. `finish` waits for it, and raises what went wrong."""

    def __init__(self) -> None:
        self._writers = ThreadPoolExecutor(_WRITERS, "adapterctl-disk")
        self._free: queue.LifoQueue[Bytes] = queue.LifoQueue()
        self._in_flight = threading.Semaphore(_SPARE_BUFFERS)
        self._lock = threading.Lock()
        self._files: list[BlockFile] = []
        self._error: Exception | None = None
        self._dirty: set[Path] = set()
        self._closed = threading.Event()
        self._flusher = threading.Thread(target=self._flush, name="adapterctl-flush", daemon=True)
        self._flusher.start()

    def create(self, path: Path, size: int) -> BlockFile:
        file = BlockFile(path, size)
        with path.open("xb") as created:
            _reserve(created.fileno(), -(-size // BLOCK) * BLOCK)
        if direct := getattr(os, "O_DIRECT", 0):
            block = self._take()
            with _if_supported():
                _write_at(path, file.flags | direct, block[:BLOCK], 0)
                file.flags, file.turn = file.flags | direct, nullcontext()
            self._free.put(block)
        self._files.append(file)
        return file

    @contextmanager
    def stream(self, file: BlockFile, offset: int) -> Iterator[Callable[[Bytes], None]]:
        """A function that takes consecutive bytes, which go in ``file`` from ``offset`` on."""
        buffer, origin = self._take(), offset - offset % BLOCK  # buffer[0] belongs at `origin`.
        start = end = offset % BLOCK

        def write(chunk: Bytes) -> None:
            nonlocal buffer, origin, start, end
            while len(chunk):
                part, chunk = chunk[: _BUFFER_BYTES - end], chunk[_BUFFER_BYTES - end :]
                buffer[end : end + len(part)] = part
                end += len(part)
                if end == _BUFFER_BYTES:
                    self._hand_over(file, buffer, origin, start, end)
                    buffer, origin, start, end = self._take(), origin + end, 0, 0

        yield write
        self._hand_over(file, buffer, origin, start, end)

    @contextmanager
    def append(self, path: Path) -> Iterator[Callable[[Bytes], None]]:
        """As `stream`, for the whole of a new file whose size is not known beforehand."""
        file = self.create(path, 0)
        with self.stream(file, 0) as put:

            def write(chunk: Bytes) -> None:
                file.size += len(chunk)
                put(chunk)

            yield write

    def finish(self) -> None:
        self._writers.shutdown()
        self.close()
        self._raise_if_failed()
        while self._files:
            file = self._files.pop()
            assert not file.shared, f"{file.path} was not filled"
            os.truncate(file.path, file.size)

    def close(self) -> None:
        self._writers.shutdown(cancel_futures=True)
        self._closed.set()
        self._flusher.join()

    def _flush(self) -> None:
        """Disks have caches too. Emptying them as we go leaves little for the final sync."""
        while not self._closed.wait(_FLUSH_SECONDS):
            for _ in range(len(self._dirty)):
                try:
                    sync(self._dirty.pop(), barrier=False)
                except OSError as error:
                    self._error = error

    def _hand_over(self, file: BlockFile, buffer: Bytes, origin: int, start: int, end: int) -> None:
        first, last = start - start % BLOCK, end + -end % BLOCK
        for at in sorted({first, last - BLOCK}) if start < end else ():
            own = range(max(start, at), min(end, at + BLOCK))
            if len(own) < BLOCK and not self._complete(file, buffer, origin, at, own):
                first, last = (at + BLOCK, last) if at == first else (first, at)
        if start < end and first < last:
            self._in_flight.acquire()
            self._writers.submit(self._write, file, buffer, origin, first, last)
        else:
            self._free.put(buffer)
        self._raise_if_failed()

    def _complete(self, file: BlockFile, buffer: Bytes, origin: int, at: int, own: range) -> bool:
        """Add our part of a shared block. If it is the last part, fill the rest in ``buffer``."""
        with self._lock:
            block = file.shared.setdefault(origin + at, _SharedBlock())
            block.data[own.start - at : own.stop - at] = buffer[own.start : own.stop]
            block.filled += len(own)
            if block.filled < min(BLOCK, file.size - origin - at):
                return False
            buffer[at : at + BLOCK] = file.shared.pop(origin + at).data
        return True

    def _write(self, file: BlockFile, buffer: Bytes, origin: int, first: int, last: int) -> None:
        try:
            with file.turn:
                _write_at(file.path, file.flags, buffer[first:last], origin + first)
            self._dirty.add(file.path)
        except Exception as error:  # Nobody waits on this job, so nobody else would see it.
            self._error = error
        finally:
            self._free.put(buffer)
            self._in_flight.release()

    def _take(self) -> Bytes:
        try:
            return self._free.get_nowait()
        except queue.Empty:
            # NumPy asks for huge pages from 4 MiB up, which the kernel pins in one step.
            spare = np.empty(_BUFFER_BYTES + _HUGE_PAGE, np.uint8)
            return spare[-spare.ctypes.data % _HUGE_PAGE :][:_BUFFER_BYTES]

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error


def sync(path: Path, *, barrier: bool = True) -> None:
    """Make a file's bytes, or a folder's entries, durable.

    On macOS, fsync stops at the drive's cache. The ``barrier`` empties that, for every file on the
    drive, which is slow: of several calls in a row, only the last needs it.
    """
    is_folder = path.is_dir()
    if sys.platform == "win32" and is_folder:  # It can't open one.
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        with _if_supported() if is_folder else nullcontext():  # SMB and FUSE mounts may refuse.
            os.fsync(descriptor)
        if sys.platform == "darwin" and barrier:
            import fcntl

            with _if_supported():
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def _write_at(path: Path, flags: int, data: Bytes, offset: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.lseek(descriptor, offset, os.SEEK_SET)
        while len(data):
            data = data[os.write(descriptor, data.data) :]
    finally:
        os.close(descriptor)


def _reserve(descriptor: int, nbytes: int) -> None:
    """Claim the space now: a full disk shows at once, and later writes need not allocate."""
    if sys.platform == "linux" and nbytes:
        with _if_supported():
            os.posix_fallocate(descriptor, 0, nbytes)


@contextmanager
def _if_supported() -> Iterator[None]:
    """Go without a call that the file system does not have. Any other failure is still raised."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise

"""Write safetensors files from many threads at once, each filling in its own tensor."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from blake3 import blake3

from adapterctl.checkpoints import fingerprints, headers
from adapterctl.checkpoints.checkpoint import Stamp
from adapterctl.checkpoints.tensors import Bytes, Tensor
from adapterctl.outputs.staging import Stage, start_writeback
from adapterctl.parallel import Workers

_WRITEBACK_BYTES = 8 << 20


class ShardWriter:
    def __init__(self, stage: Stage, raw_headers: Mapping[str, bytes], workers: Workers) -> None:
        self._stage, self._workers = stage, workers
        self._headers = {
            name: headers.parse(raw, stage.path(name)) for name, raw in raw_headers.items()
        }
        self._slots: dict[str, tuple[str, Tensor]] = {}
        self.digests: fingerprints.Digests = {}
        for name, header in self._headers.items():
            with stage.path(name).open("xb") as file:
                _reserve(file.fileno(), header.file_size)
                file.write(header.raw)
            self._slots |= {key: (name, tensor) for key, tensor in header.tensors.items()}
        stage.when_synced.append(self._remember)
        workers.expect(sum(tensor.nbytes for _, tensor in self._slots.values()))

    @contextmanager
    def tensor(self, name: str) -> Iterator[Callable[[Bytes], None]]:
        """A function that takes the tensor's bytes, in order."""
        shard, slot = self._slots[name]
        hasher = blake3()
        position = flushed = slot.offset
        with (self._stage.folder / shard).open("r+b") as file:
            file.seek(position)

            def write(chunk: Bytes) -> None:
                nonlocal position, flushed
                hasher.update(chunk.data)
                position += file.write(chunk.data)
                if position - flushed >= _WRITEBACK_BYTES or position == slot.offset + slot.nbytes:
                    start_writeback(file.fileno(), flushed, position - flushed)
                    flushed = position
                self._workers.advance(len(chunk))

            yield write
        assert position == slot.offset + slot.nbytes, f"{name} does not fill its place"
        self.digests[name] = hasher.hexdigest()

    def fingerprint(self) -> str:
        return fingerprints.fingerprint(
            {n: slot for n, (_, slot) in self._slots.items()}, self.digests
        )

    def shard_digests(self) -> dict[str, str]:
        return {n: fingerprints.shard_digest(h, self.digests) for n, h in self._headers.items()}

    def _remember(self) -> None:
        """Cache the digests, so that using or replacing the output need not read it again."""
        for name, header in self._headers.items():
            path = self._stage.folder / name
            digests = {key: self.digests[key] for key in header.tensors}
            fingerprints.remember(path, Stamp.of(path), digests, time.time_ns())


def _reserve(descriptor: int, nbytes: int) -> None:
    """Claim the space now: a full disk shows at once, and later writes need not allocate."""
    if sys.platform == "linux":
        try:
            os.posix_fallocate(descriptor, 0, nbytes)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise

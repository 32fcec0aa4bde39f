"""Write safetensors files from many threads at once, each filling in its own tensor."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from blake3 import blake3

from adapterctl.checkpoints import fingerprints, headers
from adapterctl.checkpoints.checkpoint import Stamp
from adapterctl.checkpoints.tensors import Bytes, Tensor
from adapterctl.outputs.disk import BlockFile
from adapterctl.outputs.staging import Stage
from adapterctl.parallel import Workers


class ShardWriter:
    def __init__(self, stage: Stage, raw_headers: Mapping[str, bytes], workers: Workers) -> None:
        self._stage, self._workers = stage, workers
        self._headers = {n: headers.parse(raw, stage.path(n)) for n, raw in raw_headers.items()}
        self._slots: dict[str, tuple[BlockFile, Tensor]] = {}
        self.digests: fingerprints.Digests = {}
        for name, header in self._headers.items():
            file = stage.disk.create(stage.path(name), header.file_size)
            with stage.disk.stream(file, 0) as put:
                put(np.frombuffer(header.raw, np.uint8))
            self._slots |= {key: (file, tensor) for key, tensor in header.tensors.items()}
        stage.when_synced.append(self._remember)
        workers.expect(sum(tensor.nbytes for _, tensor in self._slots.values()))

    @contextmanager
    def tensor(self, name: str) -> Iterator[Callable[[Bytes], None]]:
        """A function that takes the tensor's bytes, in order."""
        file, slot = self._slots[name]
        hasher, written = blake3(), 0
        with self._stage.disk.stream(file, slot.offset) as put:

            def write(chunk: Bytes) -> None:
                nonlocal written
                hasher.update(chunk.data)
                put(chunk)
                written += len(chunk)
                self._workers.advance(len(chunk))

            yield write
        assert written == slot.nbytes, f"{name} does not fill its place"
        self.digests[name] = hasher.hexdigest()

    def fingerprint(self) -> str:
        tensors = {name: slot for name, (_, slot) in self._slots.items()}
        return fingerprints.fingerprint(tensors, self.digests)

    def shard_digests(self) -> dict[str, str]:
        return {n: fingerprints.shard_digest(h, self.digests) for n, h in self._headers.items()}

    def _remember(self) -> None:
        """Cache the digests, so that using or replacing the output need not read it again."""
        for name, header in self._headers.items():
            path = self._stage.folder / name
            digests = {key: self.digests[key] for key in header.tensors}
            fingerprints.remember(path, Stamp.of(path), digests, time.time_ns())

"""Clean an adapter by repeating what was done to another of the same shape and settings.

A platform's adapters mostly come from one training script, and differ only in their values. The
names, checks and scales are worked out for the first. The others stream through a small buffer.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from blake3 import blake3

from adapterctl.adapters import folders, keys
from adapterctl.checkpoints import fingerprints, headers
from adapterctl.checkpoints.tensors import BITS, CHUNK_BYTES, Tensor
from adapterctl.documents import digest_of, read_object
from adapterctl.errors import InputError
from adapterctl.exporters.peft import Clean, encode
from adapterctl.outputs.staging import Stage

_RUN_BYTES = CHUNK_BYTES // 2  # With its output, that stays in a core's own cache.


@dataclass(frozen=True, slots=True)
class _Piece:
    key: str  # As the reader repairs it.
    start: int  # In elements, within its run.
    stop: int
    scale: np.float32


@dataclass(frozen=True, slots=True)
class Stencil:
    shapes: dict[str, Tensor]  # The input's tensors, by repaired key.
    runs: list[list[_Piece]]  # Neighbours in the file, read together.
    dtypes: tuple[str, str]  # In and out.
    offset: int  # Of the input's first tensor.
    header: bytes  # The output's.

    @classmethod
    def learn(cls, weights: Path, clean: Clean) -> "Stencil | None":
        """None unless the output is just the input's tensors, in order, each times a number."""
        header, order = headers.read(weights), sorted(clean.tensors)
        repaired = keys.repair(header.tensors).keys
        shapes = {repaired.get(key, key): tensor for key, tensor in header.tensors.items()}
        origins = [clean.origins.get(key, ("", 0)) for key in order]
        stored = {tensor.dtype for tensor in shapes.values()}
        if [key for key, _ in origins] != list(shapes) or len(stored) != 1:
            return None
        width = BITS[dtype := stored.pop()] // 8
        runs: list[list[_Piece]] = [[]]
        for key, scale in origins:
            start = runs[-1][-1].stop if runs[-1] else 0
            if start * width >= _RUN_BYTES:
                runs.append([])
                start = 0
            stop = start + shapes[key].nbytes // width
            runs[-1].append(_Piece(key, start, stop, np.float32(scale)))
        built = headers.build({key: clean.tensors[key] for key in order}, {})
        return cls(shapes, runs, (dtype, clean.dtype), len(header.raw), built)

    def follow(self, weights: Path, stage: Stage, name: str) -> str | None:
        """Write the file ``name``, and return the fingerprint of the input's tensors.

        Returns None for values that need the reader's own judgement: NaN, infinity, or zeros.
        """
        stored, wanted = self.dtypes
        width, sizes = BITS[stored] // 8, [run[-1].stop for run in self.runs]
        buffer, digests = np.empty(max(sizes) * width, np.uint8), {}
        size = len(self.header) + sum(sizes) * BITS[wanted] // 8
        hasher, at, is_sound = blake3(self.header), 0, True
        # The first module's two factors show that it was trained.
        witnesses = list(self.shapes)[:2]
        with (
            Tensor(stored, (sum(sizes),), weights, self.offset).reader() as read,
            stage.disk.stream(stage.disk.create(stage.path(name), size), 0) as put,
            np.errstate(all="ignore"),
        ):
            put(np.frombuffer(self.header, np.uint8))
            for run, length in zip(self.runs, sizes, strict=True):
                read(chunk := buffer[: length * width], at)
                at, data = at + len(chunk), chunk.data
                for piece in run:
                    own = data[piece.start * width : piece.stop * width]
                    digests[piece.key] = blake3(own).hexdigest()
                values = Tensor(stored, (length,), chunk).values()
                for piece in run:
                    if piece.scale != 1:
                        values[piece.start : piece.stop] *= piece.scale
                    if piece.key in witnesses:
                        is_sound &= bool(values[piece.start : piece.stop].any())
                is_sound &= bool(np.isfinite(values).all())
                hasher.update((encoded := encode(values, wanted)).data)
                put(encoded)
        stage.digests[name] = hasher.hexdigest()
        return fingerprints.fingerprint(self.shapes, digests) if is_sound else None


def shape_of(found: folders.Found) -> str | None:
    """Equal for adapters that one stencil fits. None for files that no stencil does."""
    if found.weights != folders.WEIGHTS[0]:
        return None
    config, weights = read_object(found.files[folders.CONFIG]), found.files[found.weights]
    if isinstance(targets := config.get("target_modules"), list):
        config["target_modules"] = sorted(map(str, targets))  # PEFT saves them in any order.
    try:
        header = headers.read_raw(weights)
    except InputError:  # The reader will say what is wrong.
        return None
    return digest_of([config, blake3(header).hexdigest(), weights.stat().st_size])

"""Open a checkpoint, in a folder or on the Hub, from its headers alone."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from adapterctl import hub
from adapterctl.checkpoints import files, headers, pickles
from adapterctl.checkpoints.configs import read_config
from adapterctl.checkpoints.tensors import FLOAT_NAMES, FLOATS_BY_NAME, Tensor
from adapterctl.documents import Json
from adapterctl.errors import InputError, some
from adapterctl.paths import expanded

Location = str | os.PathLike[str]

PICKLED = (".bin", ".pt")


@dataclass(frozen=True, slots=True)
class Stamp:
    """What the file system says of a file. Any write changes it: ``changed_ns`` can't be set."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        stat = path.stat()
        return cls(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@dataclass(frozen=True, slots=True)
class Shard:
    path: Path
    stamp: Stamp
    tensors: dict[str, Tensor]
    header: headers.Header | None  # None for a pickled file.
    view: str = ""  # Says how the tensors are worked out, when they are not the file's own.

    @classmethod
    def open(cls, path: Path, name: str = "") -> "Shard":
        """``name`` says what kind of file it is, where its path does not."""
        stamp = Stamp.of(path)
        if (name or path.name).endswith(PICKLED):
            return cls(path, stamp, pickles.read(path), None)
        header = headers.read(path)
        return cls(path, stamp, header.tensors, header)


@dataclass(frozen=True)
class Checkpoint:
    label: str  # How the user named it.
    folder: Path
    config: Json
    shards: dict[str, Shard]
    index: str | None
    others: list[str]  # The files that go with the weights.
    left_out: list[str]
    repository: hub.Repository | None = None
    edited: dict[str, bytes] = field(default_factory=dict)  # Files that differ from the folder's.

    def file(self, name: str) -> Tensor:
        if name not in self.edited:
            return Tensor.of_file(self.folder / name)
        return Tensor("U8", (len(self.edited[name]),), np.frombuffer(self.edited[name], np.uint8))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: t for shard in self.shards.values() for name, t in shard.tensors.items()}

    @cached_property
    def dtype(self) -> str:
        """The float type that most of its bytes are in."""
        if "quantization_config" in self.config:  # Its codes and scales would outweigh the rest.
            declared = self.config.get("dtype") or self.config.get("torch_dtype")
            if found := FLOATS_BY_NAME.get(str(declared)):
                return found
        sizes = Counter(dict.fromkeys(FLOAT_NAMES, 0))
        for tensor in self.tensors.values():
            if tensor.dtype in sizes:
                sizes[tensor.dtype] += tensor.nbytes
        return sizes.most_common(1)[0][0]

    @property
    def paths(self) -> list[Path]:
        """Everything that is read from it. Its files may be links to somewhere else."""
        return [self.folder, *(self.folder / name for name in (*self.shards, *self.others))]

    def check_unchanged(self) -> None:
        for shard in self.shards.values():
            if Stamp.of(shard.path) != shard.stamp:
                raise InputError(f"{shard.path} changed while it was being read. Run this again.")


def open_checkpoint(location: Location) -> Checkpoint:
    """Open a folder, or a Hub repository given as ``org/name``, ``org/name@revision`` or hf://."""
    label = os.fspath(location)
    folder = expanded(label)
    if folder.is_dir():
        return _open_folder(folder, label)
    if folder.exists():
        raise InputError(f"{label} is a file. Give the model's folder.")
    repository = hub.parse(label) if isinstance(location, str) else None
    if repository is None:
        raise InputError(f"There is no folder {label}.")

    def choose(names: list[str], fetch: Callable[[str], Path]) -> list[str]:
        chosen = files.select(names, fetch, label)
        return [*chosen.shards, *chosen.others, *filter(None, [chosen.index])]

    folder, pinned = hub.download(repository, choose)
    return replace(_open_folder(folder, label), repository=pinned)


def _open_folder(folder: Path, label: str) -> Checkpoint:
    chosen = files.select(files.listing(folder), folder.joinpath, label)
    shards, problems = {}, []
    for name in chosen.shards:
        try:
            shards[name] = Shard.open(folder / name)
        except InputError as error:
            problems += error.lines
    if problems := problems or _disagreements(shards, chosen.indexed):
        raise InputError(f"Can't read the model {label}.", problems)
    others = [name for name in chosen.others if (folder / name).is_file()]
    left_out = sorted({*chosen.left_out, *chosen.others} - set(others))
    config = read_config(folder / files.CONFIG) if files.CONFIG in others else {}
    if (named := config.get("transformers_weights")) not in (
        None,
        chosen.index or chosen.shards[0],
    ):
        raise InputError(
            f"The {files.CONFIG} of {label} sends loaders to other weights, in {named}.",
            hint=f"Give those the usual name, {files.SINGLE}, and take out transformers_weights.",
        )
    return Checkpoint(label, folder, config, shards, chosen.index, others, left_out)


def _disagreements(shards: dict[str, Shard], indexed: dict[str, str]) -> list[str]:
    copies = Counter(name for shard in shards.values() for name in shard.tensors)
    faults = {
        "Stored in more than one shard": [name for name, n in copies.items() if n > 1],
        "In the index but in no shard": [name for name in indexed if name not in copies],
    }
    return [f"{fault}: {some(names)}." for fault, names in faults.items() if names]

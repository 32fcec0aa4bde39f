"""The size of each module's update, worked out once for each digest and kept in the cache."""

import copy
import functools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from adapterctl import cache
from adapterctl.adapters import entries, folders, keys, mlx, settings
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.norms import update_norms
from adapterctl.checkpoints.checkpoint import Shard
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import read_object
from adapterctl.errors import InputError, io_errors
from adapterctl.parallel import Workers
from adapterctl.registry.blobs import Folder, Remote
from adapterctl.registry.snapshot import Record
from adapterctl.registry.stores import Store

Norms = dict[str, float | None]

_KIND, _FORMAT = "sizes", 1
_repair = functools.lru_cache(maxsize=16)(keys.repair)  # Most versions have the same tensor names.


@dataclass(frozen=True, slots=True)
class Sizes:
    norms: Norms | None  # None when its files could not be read.
    is_new: bool = False  # Whether the store was asked for it.
    fault: str = ""  # It may name the store.


def remember(adapter: Adapter) -> Norms:
    """`add` calls this while it has the tensors in memory, so that no report need fetch them."""
    cache.put(_KIND, [_FORMAT, adapter.digest], norms := update_norms(adapter))
    return norms


def of_records(store: Store, records: Iterable[Record], workers: Workers) -> Iterator[Sizes]:
    @functools.cache
    def outage() -> str:
        """A store that is down is tried once, and not for each version."""
        try:
            with io_errors():
                store.require_reachable()
        except InputError as error:
            return error.summary
        return ""

    def find(record: Record) -> Sizes:
        if (norms := cache.get(_KIND, [_FORMAT, record.version.digest])) is not None:
            return Sizes(norms)
        if outage():
            return Sizes(None, fault=outage())
        try:
            with io_errors(), tempfile.TemporaryDirectory(prefix="adapterctl-") as scratch:
                found = _fetch(store, record, Path(scratch))
                return Sizes(remember(_read(record.version.digest, found)), is_new=True)
        except InputError as error:
            return Sizes(None, fault=f"{record.version.reference}: {error.summary}")

    return workers.map(find, records)


def _fetch(store: Store, record: Record, scratch: Path) -> folders.Found:
    """Only its config and weights, each checked against its hash."""
    blobs, paths = store.blobs, {}
    if isinstance(blobs, Remote):  # Or this machine would be left with a copy of the whole store.
        blobs = copy.copy(blobs)
        blobs.cache = Folder(scratch)
    for file in record.files:
        if file.name in (folders.CONFIG, *folders.WEIGHTS):
            if (path := blobs.path(file.sha256)) is None:
                raise InputError(store.fault(file))
            paths[file.name] = path
    return folders.Found(paths)


def _read(digest: str, found: folders.Found) -> Adapter:
    """Its updates alone. The reader's digests and checks take most of its time; `add` ran them."""
    config = read_object(found.files[folders.CONFIG])
    shard = Shard.open(found.files[found.weights], found.weights)
    saved = shard.tensors
    if shard.header:
        data = np.asarray(np.memmap(shard.path, mode="r"))  # Fresh memory would cost more.
        saved = {
            key: Tensor(t.dtype, t.shape, data[t.offset : t.offset + t.nbytes])
            for key, t in saved.items()
        }
    if mlx.recognises(config):
        config, saved = mlx.as_peft(config, saved, folders.CONFIG)
    config.setdefault("peft_type", "BOTTLENECK")
    tensors = {name: saved[key] for key, name in _repair(tuple(saved)).keys.items()}
    updates = entries.parse(config, tensors)[0] if settings.changes_only_weights(config) else []
    return Adapter(digest, digest, "", config["peft_type"], config, tensors, updates)

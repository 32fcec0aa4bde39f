"""The size of each module's update, worked out once for each digest and kept in the cache."""

import copy
import functools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from adapterctl import cache
from adapterctl.adapters import entries, folders, keys, mlx, settings
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.norms import update_norms
from adapterctl.checkpoints import headers, pickles
from adapterctl.checkpoints.checkpoint import PICKLED
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import read_object
from adapterctl.errors import InputError, io_errors
from adapterctl.parallel import Workers
from adapterctl.registry.blobs import Folder, Remote
from adapterctl.registry.snapshot import Record
from adapterctl.registry.stores import Store

Norms = dict[str, float | None]

_KIND, _FORMAT = "sizes", 1
# Most versions have the same tensor names and shapes as the one before.
_repair = functools.lru_cache(maxsize=16)(keys.repair)
_parse = functools.lru_cache(maxsize=16)(headers.parse)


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
    saved = _tensors(found.files[found.weights], found.weights)
    if mlx.recognises(config):
        config, saved = mlx.as_peft(config, saved, folders.CONFIG)
    config.setdefault("peft_type", "BOTTLENECK")
    tensors = {name: saved[key] for key, name in _repair(tuple(saved)).keys.items()}
    updates = entries.parse(config, tensors)[0] if settings.changes_only_weights(config) else []
    return Adapter(digest, digest, "", config["peft_type"], config, tensors, updates)


def _tensors(path: Path, name: str) -> dict[str, Tensor]:
    if name.endswith(PICKLED):
        return pickles.read(path)
    placed = _parse(headers.read_raw(path), Path(name)).tensors
    data = Tensor.of_file(path).bytes()
    return {
        key: Tensor(t.dtype, t.shape, data[t.offset : t.offset + t.nbytes])
        for key, t in placed.items()
    }

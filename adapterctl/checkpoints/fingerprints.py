"""A checkpoint's identity, from its tensors' names, types, shapes and bytes."""

import time
from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path

from blake3 import blake3

from adapterctl import cache
from adapterctl.checkpoints.checkpoint import Checkpoint, Shard, Stamp
from adapterctl.checkpoints.headers import Header, Shaped
from adapterctl.documents import digest_of
from adapterctl.parallel import Workers

Digests = dict[str, str]
"""Tensor name to the BLAKE3 digest of its bytes."""

_SECOND_NS = 1_000_000_000
_TICK_NS = 20_000_000


def fingerprint(tensors: Mapping[str, Shaped], digests: Mapping[str, str]) -> str:
    return digest_of([[n, tensors[n].dtype, tensors[n].shape, digests[n]] for n in sorted(tensors)])


def shard_digest(header: Header, digests: Mapping[str, str]) -> str:
    """Stands for every byte of a safetensors file, without a second pass over them."""
    return digest_of([blake3(header.raw).hexdigest(), *(digests[name] for name in header.tensors)])


def recall(checkpoint: Checkpoint) -> Digests:
    """The digests that are known for its unchanged shards."""
    known: Digests = {}
    for shard in checkpoint.shards.values():
        known |= _recall(shard) or {}
    return known


def remember(path: Path, stamp: Stamp, digests: Digests, read_at_ns: int, view: str = "") -> None:
    """Cache the digests of a file that had ``stamp`` before it was read, at ``read_at_ns``."""
    # A write within one tick of the file system's clock would leave the stamp as it is.
    tick = _TICK_NS if stamp.changed_ns % _SECOND_NS else 2 * _SECOND_NS
    if read_at_ns - stamp.changed_ns > tick and Stamp.of(path) == stamp:
        cache.put("digests", [astuple(stamp), view], digests)


def shard_digests(shard: Shard, workers: Workers, *, cached: bool = True) -> Digests:
    if cached and (known := _recall(shard)) is not None:
        return known
    started = time.time_ns()
    workers.expect(sum(tensor.nbytes for tensor in shard.tensors.values()))
    found = workers.map(lambda tensor: tensor.digest(workers.advance), shard.tensors.values())
    digests = dict(zip(shard.tensors, found, strict=True))
    remember(shard.path, shard.stamp, digests, started, shard.view)
    return digests


def digests_of(checkpoint: Checkpoint, workers: Workers) -> Digests:
    digests: Digests = {}
    for shard in checkpoint.shards.values():
        digests |= shard_digests(shard, workers)
    return digests


def fingerprint_of(checkpoint: Checkpoint, workers: Workers) -> str:
    return fingerprint(checkpoint.tensors, digests_of(checkpoint, workers))


def _recall(shard: Shard) -> Digests | None:
    known: Digests | None = cache.get("digests", [astuple(shard.stamp), shard.view])
    return known if known is not None and known.keys() == shard.tensors.keys() else None

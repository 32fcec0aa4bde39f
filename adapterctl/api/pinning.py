"""Work out what to record of a base, without downloading its weights."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from adapterctl import hub
from adapterctl.api import places
from adapterctl.checkpoints import files, fingerprints
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.documents import digest_of, read_object
from adapterctl.errors import InputError, RefusedError, some
from adapterctl.parallel import Workers
from adapterctl.paths import expanded
from adapterctl.registry import tokenizers
from adapterctl.registry.bases import Pin
from adapterctl.registry.values import Base

Known = Callable[[str], Pin | None]
"""Finds a base in the registry by its key."""


def measure(checkpoint: Checkpoint, workers: Workers) -> tuple[str, dict[str, str]]:
    """Its fingerprint, and a short digest of each tensor, to say later which ones differ."""
    digests, tensors = fingerprints.digests_of(checkpoint, workers), checkpoint.tensors
    each = {n: digest_of([t.dtype, t.shape, digests[n]])[:16] for n, t in sorted(tensors.items())}
    return fingerprints.fingerprint(tensors, digests), each


def confirmed(pin: Pin, copy: Checkpoint, workers: Workers) -> Pin | None:
    """``pin`` with its fingerprint, if the weights of ``copy`` are the very files that it pins."""
    if copy.shards.keys() != pin.hashes.keys() or not all(
        workers.map(lambda name: hub.has_hash(copy.folder / name, pin.hashes[name]), pin.hashes)
    ):
        return None
    measured = pin.measured(*measure(copy, workers))
    copy.check_unchanged()
    return measured


def with_fingerprint(pin: Pin, download: Checkpoint, workers: Workers) -> Pin:
    if found := confirmed(pin, download, workers):
        return found
    raise RefusedError(
        f"The download of {pin.base} does not have the Hub's hashes: {some(pin.hashes)}.",
        hint=f"Run `hf download {pin.base.repository} --force-download "
        f"--revision {pin.base.revision}`.",
    )


def from_folder(pin: Pin, other: Pin, workers: Workers) -> Pin:
    """Fill in a Hub base's fingerprint from the folder of ``other``, if that is a copy of it."""
    if pin.base.fingerprint is None and other.base.path:
        with suppress(InputError):
            return confirmed(pin, open_checkpoint(Path(other.base.path)), workers) or pin
    return pin


def pin_base(location: Location, known: Known, workers: Workers) -> tuple[Pin, Checkpoint | None]:
    """Also returns the base itself, where its weights are on this machine."""
    repository = hub.parse(location) if isinstance(location, str) else None
    if repository is None or expanded(location).exists():
        local = open_checkpoint(Path(location))
        return _of_folder(local, workers), local
    # With no revision, the commit that this machine last loaded is the one that training saw.
    if repository.revision is None and (folder := hub.snapshot(repository)):
        repository = replace(repository, revision=folder.name)
    pin = known(Pin.key_on_hub(repository.name, repository.commit)) if repository.commit else None
    try:
        pin = pin or _of_repository(repository, known)
    except InputError:
        if checkpoint := _downloaded(repository):  # Offline, its weights speak for it.
            return _of_folder(checkpoint, workers), checkpoint
        raise
    checkpoint = _downloaded(replace(repository, revision=pin.base.revision))
    if checkpoint and checkpoint.shards.keys() - pin.hashes.keys():
        checkpoint = None  # Only another copy of the weights was downloaded.
    if checkpoint and pin.base.fingerprint is None:
        pin = with_fingerprint(pin, checkpoint, workers)
    return pin, checkpoint


def _downloaded(repository: hub.Repository) -> Checkpoint | None:
    if folder := hub.snapshot(repository):
        with suppress(InputError):
            return replace(open_checkpoint(folder), label=str(repository))
    return None


def _of_folder(checkpoint: Checkpoint, workers: Workers) -> Pin:
    fingerprint, tensors = measure(checkpoint, workers)
    checkpoint.check_unchanged()
    folder = Path(os.path.realpath(checkpoint.folder))
    places.remember(fingerprint, folder)
    base = Base(fingerprint, path=str(folder))
    if origin := hub.snapshot_of(folder):
        base = replace(base, repository=origin.name, revision=origin.revision)
    return Pin.of_content(
        base, checkpoint.config, {}, tensors, tokenizers.of_checkpoint(checkpoint)
    )


def _of_repository(repository: hub.Repository, known: Known) -> Pin:
    tree = hub.look_up(repository, or_folder=True)
    name, commit = repository.name, str(tree.repository.revision)
    if pin := known(key := Pin.key_on_hub(name, commit)):
        return pin
    fetch = partial(hub.fetch, tree)
    chosen = files.select(tree.hashes, fetch, str(repository))
    config = read_object(fetch(files.CONFIG)) if files.CONFIG in tree.hashes else {}
    hashes = {file: tree.hashes[file] for file in chosen.shards}
    return Pin(
        key, Base(None, name, commit), config, hashes, {}, tokenizers.digests(chosen.others, fetch)
    )

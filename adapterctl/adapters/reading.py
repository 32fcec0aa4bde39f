"""Read an adapter, repairing what can be repaired and noting what is wrong."""

import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain

from blake3 import blake3

from adapterctl import privacy
from adapterctl.adapters import checks, entries, folders, keys, mlx, patterns, provenance, settings
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.updates import Entry
from adapterctl.checkpoints import files
from adapterctl.checkpoints.checkpoint import Location, Shard, Stamp
from adapterctl.checkpoints.fingerprints import fingerprint
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import Json, digest_of, read_document, read_object
from adapterctl.errors import InputError
from adapterctl.parallel import Workers

_MOST_JOBS = 128
_Loaded = tuple[Tensor, str, str | None]  # With its digest, and what is wrong with it.


def read_adapter(reference: Location, workers: Workers, ignored: Collection[str] = ()) -> Adapter:
    """Read a folder, a weights file or an hf:// reference. ``ignored`` names config fields."""
    return read_files(os.fspath(reference), folders.locate(reference), workers, ignored)


def read_files(
    label: str, found: folders.Found, workers: Workers, ignored: Collection[str] = ()
) -> Adapter:
    config = read_object(path := found.files[folders.CONFIG])
    if "peft_type" not in config and isinstance(settled := config.get("config"), dict):
        base = config.get("model_name")
        config = {"peft_type": "BOTTLENECK", "base_model_name_or_path": base}
        config |= {"config": dict(sorted(settled.items()))}
    if not mlx.recognises(config):
        settings.validate(config, str(path))
    shard = Shard.open(found.files[found.weights], found.weights)
    tensors = shard.tensors
    if mlx.recognises(config):
        config, tensors = mlx.as_peft(config, tensors, str(path))
        settings.validate(config, str(path))
    adapter = assemble(label, settings.without(config, ignored), tensors, _texts(found), workers)
    return _in_folder(adapter, found, shard.stamp)


def read_sibling(
    like: Adapter, label: str, found: folders.Found, of_tensors: str, stamp: Stamp
) -> Adapter:
    """The identity of an adapter with the settings of ``like``, whose tensors the caller read.

    ``stamp`` is that of its weights file before that. The result holds no tensors.
    """
    companions = _texts(found)
    digest = _digest(like.config, of_tensors, companions)
    adapter = Adapter(label, digest, of_tensors, like.method, like.config, {}, [], companions)
    return _in_folder(replace(adapter, repairs=like.repairs), found, stamp)


def _texts(found: folders.Found) -> dict[str, bytes]:
    return {name: read_document(path) for name, path in found.companions.items()}


def _in_folder(adapter: Adapter, found: folders.Found, stamp: Stamp) -> Adapter:
    weights = found.files[found.weights]
    if Stamp.of(weights) != stamp:
        raise InputError(f"{weights} changed while it was being read. Is it still training?")
    model_config = read_object(found.files[files.CONFIG]) if files.CONFIG in found.files else {}
    paths = [found.files[folders.CONFIG], weights]
    adapter = replace(adapter, paths=paths, model_config=model_config)
    if found.folder is None:
        return adapter
    base = adapter.config.get("base_model_name_or_path")
    training = provenance.find(found.folder, adapter.digest, model_config, base)
    return replace(adapter, paths=[found.folder, *paths], training=training)


def _digest(config: Json, of_tensors: str, companions: dict[str, bytes]) -> str:
    texts = {
        name: blake3(privacy.settings_file(name, data)).hexdigest()
        for name, data in sorted(companions.items())
    }
    return digest_of([settings.identity(privacy.without_paths(config)), of_tensors, texts])


def _load(saved: dict[str, Tensor], names: list[str], workers: Workers) -> Iterator[_Loaded]:
    def load(name: str) -> _Loaded:
        tensor = saved[name].in_memory()
        return tensor, tensor.digest(), checks.of_tensor(name, tensor)

    # Handing a job to a thread costs more than reading one expert's factor.
    step = len(names) // _MOST_JOBS + 1
    batches = (names[start : start + step] for start in range(0, len(names), step))
    return chain.from_iterable(workers.map(lambda batch: [*map(load, batch)], batches))


def assemble(
    label: str,
    config: Json,
    saved: dict[str, Tensor],
    companions: dict[str, bytes],
    workers: Workers,
) -> Adapter:
    method = config["peft_type"]
    repaired = keys.repair(saved)
    patterns.refuse_endless(config, repaired.keys.values(), label)
    tensors, digests, problems = {}, {}, list(repaired.problems)
    loaded = _load(saved, list(repaired.keys), workers)
    for name, (tensor, digest, fault) in zip(repaired.keys.values(), loaded, strict=True):
        tensors[name], digests[name] = tensor, digest
        problems += filter(None, [fault])
    tensors = dict(sorted(tensors.items()))
    unreadable = checks.of_sizes(method, tensors) + repaired.problems
    obstacles = settings.obstacles(config)
    found: list[Entry] = []
    parseable = settings.changes_only_weights(config)
    if parseable and not unreadable and all(tensor.is_numeric for tensor in tensors.values()):
        found, faults = entries.parse(config, tensors)
        problems += faults or checks.of_effect(found)
    of_tensors = fingerprint(tensors, digests)
    return Adapter(
        label=label,
        digest=_digest(config, of_tensors, companions),
        fingerprint=of_tensors,
        method=method,
        config=config,
        tensors=tensors,
        entries=found,
        files=companions,
        repairs=repaired.repairs,
        problems=list(dict.fromkeys(unreadable + problems)),
        obstacles=obstacles,
    )

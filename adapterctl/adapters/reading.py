"""Read an adapter, repairing what can be repaired and noting what is wrong."""

import os
from collections.abc import Collection
from dataclasses import replace

from blake3 import blake3

from adapterctl.adapters import checks, entries, folders, keys, mlx, provenance, settings
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.updates import Entry
from adapterctl.checkpoints import files
from adapterctl.checkpoints.checkpoint import Location, Shard, Stamp
from adapterctl.checkpoints.fingerprints import fingerprint
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import Json, digest_of, read_document, read_object
from adapterctl.errors import InputError
from adapterctl.parallel import Workers


def read_adapter(reference: Location, workers: Workers, ignored: Collection[str] = ()) -> Adapter:
    """Read a folder, a weights file or an hf:// reference. ``ignored`` names config fields."""
    found = folders.locate(reference)
    config = read_object(found.config)
    if "peft_type" not in config and isinstance(config.get("config"), dict):
        config = {"peft_type": "BOTTLENECK", "base_model_name_or_path": config.get("model_name")}
    if not mlx.recognises(config):
        settings.validate(config, str(found.config))
    shard = Shard.open(found.weights)
    tensors = shard.tensors
    if mlx.recognises(config):
        config, tensors = mlx.as_peft(config, tensors, str(found.config))
        settings.validate(config, str(found.config))
    beside = found.config.with_name(files.CONFIG)
    model_config = read_object(beside) if beside.is_file() else {}
    adapter = assemble(
        os.fspath(reference),
        settings.without(config, ignored),
        tensors,
        {name: read_document(path) for name, path in found.companions.items()},
        workers,
    )
    if Stamp.of(shard.path) != shard.stamp:
        raise InputError(f"{shard.path} changed while it was being read. Is it still training?")
    paths = [found.config.parent, found.config, found.weights]
    training = provenance.find(
        found.config.parent, model_config, config.get("base_model_name_or_path")
    )
    return replace(adapter, paths=paths, training=training, model_config=model_config)


def assemble(
    label: str,
    config: Json,
    saved: dict[str, Tensor],
    companions: dict[str, bytes],
    workers: Workers,
) -> Adapter:
    def load(key: str) -> tuple[Tensor, str, str | None]:
        tensor = saved[key].in_memory()
        return tensor, tensor.digest(), checks.of_tensor(key, tensor)

    method = config["peft_type"]
    repaired = keys.repair(saved)
    tensors, digests, problems = {}, {}, list(repaired.problems)
    for key, (tensor, digest, fault) in zip(
        repaired.keys, workers.map(load, repaired.keys), strict=True
    ):
        name = repaired.keys[key]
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
    digest = digest_of(
        [
            settings.identity(config),
            of_tensors,
            {name: blake3(data).hexdigest() for name, data in sorted(companions.items())},
        ]
    )
    return Adapter(
        label=label,
        digest=digest,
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

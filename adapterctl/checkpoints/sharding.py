"""Divide an output's tensors among safetensors files."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from adapterctl.checkpoints import files, headers
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.headers import Shaped
from adapterctl.checkpoints.tensors import byte_count
from adapterctl.documents import parse_object, render
from adapterctl.errors import UsageError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Sharding:
    headers: dict[str, bytes]  # By file name.
    index: dict[str, bytes]  # The index file by name, when there is more than one shard.


def parse_size(value: int | str) -> int:
    """Bytes, from a number or from text such as ``5GB`` or ``512MiB``."""
    found = _SIZE.fullmatch(str(value).strip())
    if found:
        power = " kmgt".index((found[2] or " ").lower())
        if nbytes := int(float(found[1]) * (1024 if found[3] else 1000) ** power):
            return nbytes
    raise UsageError(f"{value!r} is not a size. Write it like 5GB or 512MiB.")


def like(base: Checkpoint, tensors: Mapping[str, Shaped], prefix: str = "") -> Sharding:
    """The base's own division, with its headers and index wherever they still hold.

    ``prefix`` is what the output puts before the base's names. A new tensor goes beside its
    module's weight, or else in the last shard.
    """
    groups = [
        {n: tensors[n] for name in shard.tensors if (n := _renamed(name, prefix, tensors))}
        for shard in base.shards.values()
    ]
    homes = {name: group for group in groups for name in group}
    for name in (name for name in tensors if name not in homes):
        module = re.sub(r"\.(weight\..*|[^.]*)$", "", name)
        homes.get(f"{module}.weight", groups[-1])[name] = tensors[name]
    if any(shard.header is None for shard in base.shards.values()):
        return _numbered(base, groups)
    built, intact = {}, True
    for (file, shard), group in zip(base.shards.items(), groups, strict=True):
        assert shard.header is not None
        same = _outline(group) == _outline(shard.tensors)
        built[file] = shard.header.raw if same else headers.build(group, shard.header.metadata)
        intact &= same
    if base.index is None:
        return Sharding(built, {})
    if intact:
        return Sharding(built, {base.index: base.file(base.index).bytes().tobytes()})
    return Sharding(built, {base.index: _index(base, dict(zip(built, groups, strict=True)))})


def by_size(base: Checkpoint, tensors: Mapping[str, Shaped], limit: int) -> Sharding:
    """Shards of at most ``limit`` bytes of tensors. A larger tensor gets a shard to itself."""
    groups: list[dict[str, Shaped]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        nbytes = byte_count(tensor.dtype, tensor.shape)
        if groups[-1] and used + nbytes > limit:
            groups.append({})
            used = 0
        groups[-1][name] = tensor
        used += nbytes
    return _numbered(base, groups)


def _renamed(name: str, prefix: str, tensors: Mapping[str, Shaped]) -> str | None:
    return next((n for n in (prefix + name, name) if n in tensors), None)


def _outline(tensors: Mapping[str, Shaped]) -> list[object]:
    return [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]


def _numbered(base: Checkpoint, groups: list[dict[str, Shaped]]) -> Sharding:
    if len(groups) == 1:
        return Sharding({files.SINGLE: headers.build(groups[0], {})}, {})
    named = {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }
    built = {file: headers.build(group, {}) for file, group in named.items()}
    return Sharding(built, {files.INDEX: _index(base, named)})


def _index(base: Checkpoint, groups: Mapping[str, Mapping[str, Shaped]]) -> bytes:
    index = parse_object(base.file(base.index).bytes().tobytes(), base.index) if base.index else {}
    found = index.get("metadata")
    metadata = found if isinstance(found, dict) else {}
    tensors = [tensor for group in groups.values() for tensor in group.values()]
    metadata["total_size"] = sum(byte_count(t.dtype, t.shape) for t in tensors)
    if "total_parameters" in metadata:
        metadata["total_parameters"] = sum(math.prod(t.shape) for t in tensors)
    weight_map = {name: file for file, group in groups.items() for name in group}
    return render({"metadata": metadata, "weight_map": dict(sorted(weight_map.items()))})

"""The layout of a checkpoint of a known family, from its headers and config alone."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.configs import depths, saved_class
from adapterctl.checkpoints.families import FAMILIES, UNUSED, Family, Head
from adapterctl.checkpoints.layout import Counted, Layout, Parameter, Place, Role
from adapterctl.checkpoints.tensors import Shape
from adapterctl.documents import Json

_BLOCK = re.compile(r"(.*?)\.(\d+)\.")  # Its stack, and its number there.
_COUNTED: dict[str, Counted] = {"vocabulary": "vocabulary", "labels": "labels"}


def recognise(base: Checkpoint, role: Role, names: Collection[str]) -> Layout | None:
    """None where anything is out of the ordinary, or one of ``names`` has no place."""
    family = FAMILIES.get(base.config.get("model_type") or "")
    head = _head(family, role, base.config) if family else None
    if family is None or head is None:
        return None
    if family.transposed and any(shard.view for shard in base.shards.values()):
        return None  # bitsandbytes turns a Conv1D's weight round, so its shape would mislead.
    body = _body(family, base)
    if not _is_ordinary(family, body, base.config):
        return None
    prefix = "" if head.is_bare else family.body
    parameters = {prefix + name: found for name, found in body.items()}
    embedding, ties = prefix + family.embedding, {}
    if table := parameters.get(embedding):
        parameters |= dict.fromkeys(family.aliases, table) | _layers(head, table, base.config)
        if head.generates and (
            family.aliases or base.config.get("tie_word_embeddings", family.tied)
        ):
            ties = dict.fromkeys(
                [*(f"{n}.weight" for n in head.layers), *family.aliases], embedding
            )
    strangers = [name for name in names if name not in parameters]
    places = _places(family, parameters, [*base.tensors, *strangers])
    if not all(name in places for name in strangers):
        return None
    stored = (name for name in base.tensors if name in places)
    bare = all(places[name].parameter == prefix + family.renamed(name) for name in stored)
    return Layout(
        architecture=head.architecture,
        parameters=parameters,
        places=places,
        ties=ties,
        role=role,
        has_head=not head.is_bare,
        prefix=prefix if bare else "",
        embedding=embedding if table and table.kind == "embedding" else None,
        flag_unties=not family.aliases,
    )


def _head(family: Family, role: Role, config: Json) -> Head | None:
    """The class that `architectures.model_class` would choose."""
    saved = saved_class(config)
    for head in family.heads:
        if role.model_class or not role.task:
            if head.architecture == (role.model_class or saved):
                return head
        elif head.task == role.task and (head.architecture == saved or not head.generates):
            return head
    return None


def _body(family: Family, base: Checkpoint) -> dict[str, Parameter]:
    """The parameters under the head, without their prefix. A bare body is stored without it."""
    prefix = family.body if any(name.startswith(family.body) for name in base.tensors) else ""
    outside = tuple(f"{layer}." for head in family.heads for layer in head.layers)
    stored = {family.renamed(name): tensor.shape for name, tensor in base.tensors.items()}
    return {
        inner: _parameter(family, inner, shape)
        for name, shape in stored.items()
        if name.startswith(prefix) and not name.startswith(outside)
        if not UNUSED.search(inner := name.removeprefix(prefix))
    }


def _parameter(family: Family, name: str, shape: Shape) -> Parameter:
    layer = Place(name).module.rpartition(".")[2]
    if len(shape) < 2:
        return Parameter(shape, "other")
    if len(shape) > 2:
        return Parameter(shape, "convolution" if name.endswith(".weight") else "experts")
    if name == family.embedding:
        return Parameter(shape, "embedding", "vocabulary")
    if layer in family.tables:
        return Parameter(shape, "embedding")
    matrix = Parameter(shape, "transposed" if family.transposed else "linear")
    return replace(matrix, quantised=layer not in family.unquantised)


def _is_ordinary(family: Family, body: dict[str, Parameter], config: Json) -> bool:
    """Whether it has the blocks and tokens that its config says, and no layer besides."""
    blocks = {name: _BLOCK.match(name) for name in body}
    stacks = Counter(stack for stack, _ in {found.groups() for found in blocks.values() if found})
    declared = depths(config).values()
    layers = [name for name, found in body.items() if found.quantised]
    table = body.get(family.embedding)
    return (
        bool(stacks)
        and all(depth in stacks.values() for depth in declared)
        and all(depth in declared or not declared for depth in stacks.values())
        and all(blocks[name] and name.endswith(".weight") for name in layers)
        and (table is None or len(table.shape) > 1)
        and config.get("vocab_size") in (None, table.shape[0] if table else None)
    )


def _layers(head: Head, table: Parameter, config: Json) -> dict[str, Parameter]:
    width, labels = table.shape[-1], config.get("num_labels") or len(config.get("id2label") or "01")
    sizes = {"vocabulary": table.shape[0], "labels": labels, "width": width, "span": 2}
    found = {}
    for layer, outputs in head.layers.items():
        rows = Parameter((sizes[outputs],), "other", _COUNTED.get(outputs))
        # transformers spares the output embedding, and a last layer that ends in its weight.
        quantised = head.biased and not head.generates
        found[f"{layer}.weight"] = replace(
            rows, shape=(*rows.shape, width), kind="linear", quantised=quantised
        )
        found |= {f"{layer}.bias": rows} if head.biased else {}
    return found


def _places(family: Family, parameters: Collection[str], names: list[str]) -> dict[str, Place]:
    places = {}
    for name in names:
        new = family.renamed(name)
        ways = (new, family.body + new, new.removeprefix(family.body))
        if found := next((way for way in ways if way in parameters), None):
            places[name] = Place(found)
    return places

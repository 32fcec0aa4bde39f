"""Trace a model one layer deep, to learn in seconds, and with no weights, whether it can be."""

import re
from collections.abc import Callable

from adapterctl import cache
from adapterctl.documents import Json
from adapterctl.exporters.onnx import families, templates

_KIND = "rehearsals"
_DEPTH = re.compile(r"(n|num|encoder|decoder)_(hidden_|encoder_|decoder_)?layers?")


def known_obstacles(architecture: str, config: Json) -> list[str]:
    """What an earlier rehearsal found. This imports nothing heavy."""
    return cache.get(_KIND, templates.key_of_model(architecture, config)) or []


def obstacles(
    architecture: str, config: Json, at_hand: bool, announce: Callable[[str], None]
) -> list[str]:
    """``at_hand``: no download is waiting, so a model that is shallow already needs no copy."""
    copy = shallow(config)
    is_built = families.gap(architecture, families.language(config)) is None
    if is_built or (at_hand and copy == config):
        return []
    # A failure is tried again: it may have been for want of memory.
    if cache.get(_KIND, key := templates.key_of_model(architecture, config)) == []:
        return []
    announce(f"Trying a layer of {architecture}.")
    from adapterctl.exporters.onnx import trials

    cache.put(_KIND, key, found := trials.obstacles(architecture, copy, config))
    return found


def shallow(config: Json) -> Json:
    """With as few layers as have one of each kind."""
    kinds = config.get("layer_types")
    least = 1 + max(map(kinds.index, kinds)) if kinds and isinstance(kinds, list) else 1
    depths = {k: v for k, v in config.items() if _DEPTH.fullmatch(k) and isinstance(v, int)}
    copy = config | {key: min(depth, least) for key, depth in depths.items()}
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            copy[key] = shallow(value)
        elif isinstance(value, list) and len(value) in depths.values() and key != "architectures":
            copy[key] = value[:least]  # A setting for each layer.
        elif isinstance(value, list) and key == "depths":  # Of a vision model's stages.
            copy[key] = [1] * len(value)
    return copy

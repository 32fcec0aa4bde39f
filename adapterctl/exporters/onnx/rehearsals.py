"""Trace a model one layer deep, to learn in seconds, and with no weights, whether it can be."""

from collections.abc import Callable

from adapterctl import cache
from adapterctl.checkpoints import configs
from adapterctl.documents import Json
from adapterctl.exporters.onnx import senses, templates
from adapterctl.exporters.onnx.builder import coverage
from adapterctl.merging.bases import TrainedBase

_KIND = "rehearsals"
# With torch 2.13. An export tries them all the same, since a later one may do better.
_EXPECTED_TO_FAIL = ("funnel", "led", "longformer", "reformer", "xlnet")


def known_obstacles(base: TrainedBase) -> list[str]:
    """What a rehearsal found, or else is expected to. This imports nothing heavy."""
    found: list[str] | None = cache.get(_KIND, _key(base))
    if found is None and base.stored.config.get("model_type") in _EXPECTED_TO_FAIL:
        return [f"torch.onnx is not known to be able to trace {base.layout.architecture}."]
    return found or []


def obstacles(base: TrainedBase, announce: Callable[[str], None]) -> list[str]:
    architecture, config = str(base.layout.architecture), base.stored.config
    copy = shallow(config)
    is_built = coverage.gap(architecture, senses.language(config)) is None
    # With no download to save, a model of two layers may as well fail in its own trace.
    is_quick = base.stored.shards and _depth(config) <= 2 * _depth(copy)
    # A failure on record is always tried again, so that one made by chance does not last.
    known = None if is_built else cache.get(_KIND, _key(base))
    if not known and (is_built or is_quick or known == []):
        return []
    announce(f"Trying a layer of {architecture}.")
    from adapterctl.exporters.onnx.capture import weightless

    cache.put(_KIND, _key(base), found := weightless.obstacles(architecture, copy, config))
    return found


def _key(base: TrainedBase) -> object:
    return templates.key_of_model(str(base.layout.architecture), base.stored.config)


def _depth(config: Json) -> int:
    stages, stacks = config.get("depths"), configs.depths(senses.language(config))
    return sum(stages if isinstance(stages, list) else stacks.values())


def shallow(config: Json) -> Json:
    """With as few layers as have one of each kind."""
    if isinstance(stages := config.get("depths"), list):  # A vision model's, which all differ.
        return config | {"depths": [1] * len(stages)}
    kinds = config.get("layer_types")
    least = 1 + max(map(kinds.index, kinds)) if kinds and isinstance(kinds, list) else 1
    depths = configs.depths(config)
    copy = config | {key: min(depth, least) for key, depth in depths.items()}
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            copy[key] = shallow(value)
        elif isinstance(value, dict) and key == "per_layer_config":
            copy[key] = {
                n: own for n, own in value.items() if str(n).isdecimal() and int(n) < least
            }
        elif key == "num_kv_shared_layers":  # Gemma 4's last ones, which are gone.
            copy[key] = 0
        elif isinstance(value, list) and len(value) in depths.values() and key != "architectures":
            copy[key] = value[:least]  # A setting for each layer.
    return copy

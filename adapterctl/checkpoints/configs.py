"""A model's config.json, checked once for all that read it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adapterctl.documents import Json, read_object
from adapterctl.errors import InputError

# transformers makes an object for each of these before it looks at a weight.
MAX_LAYERS, MAX_LABELS = 2_000, 1_000_000

_STACK = re.compile(r"(n|num|encoder|decoder)_(hidden_|encoder_|decoder_)?layers?")
_LAYERS = re.compile(rf"{_STACK.pattern}|(n|num)_\w+_layers?|depth")
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("model_type", "transformers_weights"), (str, "text")),
    **dict.fromkeys(("architectures", "layer_types"), (list, "a list of names")),
    **dict.fromkeys(("vocab_size", "num_labels"), (int, "a whole number")),
    **dict.fromkeys(("text_config", "quantization_config", "id2label"), (dict, "an object")),
}


def read_config(path: Path) -> Json:
    config = read_object(path)
    if problems := [*_misshapen(config), *_oversized(config)]:
        raise InputError(f"{path} has invalid settings.", problems)
    return config


def saved_class(config: Json) -> str | None:
    """The class that the model was saved from."""
    return next(iter(config.get("architectures") or ()), None)


def depths(config: Json) -> dict[str, int]:
    """The settings that say how many blocks a stack has."""
    return {k: v for k, v in config.items() if _STACK.fullmatch(k) and isinstance(v, int)}


def _misshapen(section: Json) -> Iterator[str]:
    for name, (kind, wanted) in _TYPES.items():
        if (value := section.get(name)) is None:
            continue
        names = value if isinstance(value, list) else []
        if type(value) is not kind or not all(isinstance(item, str) for item in names):
            yield f"{name} must be {wanted}, not {str(value)[:60]!r}."
        elif name == "text_config":
            yield from _misshapen(section[name])


def _oversized(section: Json) -> Iterator[str]:
    for name, value in section.items():
        limit = MAX_LAYERS if _LAYERS.fullmatch(name) else MAX_LABELS * (name == "num_labels")
        if isinstance(value, dict) and name != "label2id":  # A label can have any name.
            yield from _oversized(value)
        elif limit and isinstance(value, int) and value > limit:
            yield f"{name} is {str(value)[:60]}; the limit is {limit:,}."

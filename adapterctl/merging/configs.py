"""The merged model's config: the base's, changed only where it must be."""

import copy

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.tensors import FLOAT_NAMES
from adapterctl.documents import Json
from adapterctl.merging.inventory import Inventory

_DTYPE_KEYS = ("dtype", "torch_dtype")


def text_section(config: Json) -> Json:
    """The language model's settings, which a vision-language model keeps apart."""
    found = config.get("text_config")
    return found if isinstance(found, dict) else config


def edited_config(
    base: Checkpoint, inventory: Inventory, dtype: str, untie: bool, saved: Json
) -> Json:
    """``saved`` is the model config that was saved beside the adapter, if one was."""
    config = copy.deepcopy(base.config)
    text = text_section(config)
    if dtype != base.dtype:
        _set_dtype(config, FLOAT_NAMES[dtype])
    if inventory.architecture:
        config["architectures"] = [inventory.architecture]
    if untie:
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    if rows := inventory.resized.get("vocabulary"):
        text["vocab_size"] = rows
        config |= {"vocab_size": rows} if "vocab_size" in config else {}
    if number := inventory.resized.get("labels"):
        _set_labels(config, number, saved, new_task=inventory.architecture is not None)
    return config


def _set_dtype(config: Json, name: str) -> None:
    for key in [key for key in _DTYPE_KEYS if key in config] or ["torch_dtype"]:
        config[key] = name
    for section in (value for value in config.values() if isinstance(value, dict)):
        section |= {key: name for key in _DTYPE_KEYS if section.get(key) in FLOAT_NAMES.values()}


def _set_labels(config: Json, number: int, saved: Json, new_task: bool) -> None:
    offered = [saved.get("id2label"), None if new_task else config.get("id2label")]
    fitting = [names for names in offered if isinstance(names, dict) and len(names) == number]
    names = fitting[0] if fitting else {str(index): f"LABEL_{index}" for index in range(number)}
    if names != config.get("id2label"):
        config["id2label"] = names
        config["label2id"] = {str(name): index for index, name in enumerate(names.values())}
        config.pop("problem_type", None)
    config |= dict.fromkeys({"num_labels", "_num_labels"} & config.keys(), number)
    config |= {
        key: saved[key] for key in ("problem_type", "pad_token_id") if saved.get(key) is not None
    }

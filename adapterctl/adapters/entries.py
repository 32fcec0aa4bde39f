"""Turn an adapter's tensors into updates, accounting for every one of them."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from adapterctl.adapters import keys, methods, settings
from adapterctl.adapters.patterns import Names
from adapterctl.adapters.updates import (
    Entry,
    Gain,
    LowRank,
    OnParameter,
    Replacement,
    Rows,
    Scaling,
    Shift,
    ThroughPeft,
)
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import Json

BASE_LAYER = ".base_layer"

_OWN_KEY = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_[^.]+(\..+)?|ia3_l|(token_adapter\.)?trainable_tokens_delta)"
)
BASE_KEY = re.compile(r"(?P<module>.+?)(\.token_adapter)?\.base_layer\.(?P<leaf>weight|bias)")
_PAIRS = (
    ("lora_A.weight", "lora_B.weight"),
    ("lora_embedding_A", "lora_embedding_B"),
    ("lora_A", "lora_B"),
)
_HEADS = {"SEQ_CLS": ["classifier", "score"], "QUESTION_ANS": ["qa_outputs"]}
_HEADS["TOKEN_CLS"] = _HEADS["SEQ_CLS"]


class _FaultError(Exception):
    """Something is wrong with one module's tensors."""


def parse(config: Json, tensors: dict[str, Tensor]) -> tuple[list[Entry], list[str]]:
    """The updates, and the problems with the tensors that make none."""
    own = config["peft_type"] in methods.OWN
    targets, scaling = Names(config.get("target_modules")), settings.scaling(config)
    entries, problems = [], []
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if keys.is_leftover(key):
            continue
        if own and (found := _OWN_KEY.fullmatch(key)):
            modules[found["module"]][found["part"]] = tensor
        elif found := BASE_KEY.fullmatch(key):
            entries.append(Entry(f"{found['module']}.{found['leaf']}", Replacement(tensor, False)))
        elif not own and (module := _targeted_prefix(config, targets, key)):
            modules[module][key] = tensor
        elif own or not key.startswith("base_model."):  # Those are shared by all modules.
            entries.append(Entry(key, Replacement(tensor, is_saved_module(config, key))))
    for module, parts in modules.items():
        if not own:
            entries.append(Entry(f"{module}.weight", ThroughPeft(tuple(parts))))
            continue
        on_parameter = bool(config.get("target_parameters")) and module not in targets
        try:
            entries += _low_rank(config, scaling, module, parts, on_parameter)
            entries += [*_gain(module, parts), *_rows(config, module, parts)]
            if parts:
                raise _FaultError(f"unknown tensor {', '.join(parts)}")
        except _FaultError as fault:
            problems.append(f"{module}: {fault}.")
    return entries, problems


def is_saved_module(config: Json, key: str) -> bool:
    """Whether PEFT trained a copy of the module that holds ``key``."""
    names = [*(config.get("modules_to_save") or ()), *_HEADS.get(config.get("task_type") or "", ())]
    return any(f"{name}." in key for name in names)


def unnested(module: str) -> tuple[str, int]:
    """The module's own name, and how many of PEFT's wrappers a key goes through to reach it."""
    return module.replace(BASE_LAYER, ""), module.count(BASE_LAYER)


def _targeted_prefix(config: Json, targets: Names, key: str) -> str | None:
    module = next((prefix for prefix in keys.prefixes(key) if prefix in targets), None)
    plain = key in (f"{module}.weight", f"{module}.bias")
    return None if plain or is_saved_module(config, key) else module


def _low_rank(
    config: Json, scaling: Scaling, module: str, parts: dict[str, Tensor], on_parameter: bool
) -> Iterator[Entry]:
    pair = next((pair for pair in _PAIRS if pair[0] in parts or pair[1] in parts), None)
    if pair is None:
        return
    for present, absent in (pair, pair[::-1]):
        if absent not in parts:
            raise _FaultError(f"has {present} but no {absent}; the save is incomplete")
    down, up = (parts.pop(name).values() for name in pair)
    if down.ndim < 2 or up.ndim < 2 or up.size != len(up) * len(down):
        raise _FaultError(
            f"its factors' shapes, {list(down.shape)} and {list(up.shape)}, do not fit"
        )
    if config["peft_type"] == "ADALORA":
        yield _adaptive(config, module, down, up, parts)
        return
    down, up = down.reshape(len(down), -1), up.reshape(len(up), -1)
    if on_parameter:
        yield Entry(f"{module}.*", OnParameter(down, up, *unnested(module), scaling))
        return
    if len(down) != (rank := scaling.rank_of(module)):
        raise _FaultError(f"its rank is {len(down)}, but the config says {rank}")
    magnitude = _optional(config, "use_dora", parts, "lora_magnitude_vector", len(up))
    scale, saved = scaling.scale_of(module), (f"{module}.{pair[0]}", f"{module}.{pair[1]}")
    embedding = pair == _PAIRS[1]
    update = LowRank(down, up, scale, scaling.alpha_of(module), magnitude, embedding, saved)
    yield Entry(f"{module}.weight", update)
    if (bias := _optional(config, "lora_bias", parts, "lora_B.bias", len(up))) is not None:
        yield Entry(f"{module}.bias", Shift(bias, scale))


def _optional(
    config: Json, flag: str, parts: dict[str, Tensor], name: str, length: int
) -> np.ndarray | None:
    if (name in parts) != bool(config.get(flag)):
        state = "true, but there is no" if config.get(flag) else "not set, but there is a"
        raise _FaultError(f"{flag} is {state} {name}")
    if name not in parts:
        return None
    values = parts.pop(name).values().reshape(-1)
    if len(values) != length:
        raise _FaultError(f"{name} has {len(values)} values for {length} outputs")
    return values


def _adaptive(
    config: Json, module: str, down: np.ndarray, up: np.ndarray, parts: dict[str, Tensor]
) -> Entry:
    if "lora_E" not in parts or parts["lora_E"].shape != (len(down), 1) or down.ndim + up.ndim != 4:
        raise _FaultError(f"has no lora_E of shape {[len(down), 1]}")
    # AdaLoRA divides by the rank that it started with, however much was pruned since.
    start, alpha = settings.setting(config, "init_r"), settings.setting(config, "lora_alpha")
    scale = (alpha if alpha > 0 else len(down)) / (start + 1e-5)
    return Entry(f"{module}.weight", LowRank(down * parts.pop("lora_E").values(), up, scale, alpha))


def _gain(module: str, parts: dict[str, Tensor]) -> Iterator[Entry]:
    if "ia3_l" in parts:
        factors = parts.pop("ia3_l").values()
        if factors.ndim != 2 or 1 not in factors.shape:
            raise _FaultError(f"ia3_l has shape {list(factors.shape)}; only linear layers merge")
        yield Entry(
            f"{module}.weight", Gain(factors.ravel(), "out" if factors.shape[1] == 1 else "in")
        )


def _rows(config: Json, module: str, parts: dict[str, Tensor]) -> Iterator[Entry]:
    for name in [name for name in parts if name.endswith("trainable_tokens_delta")]:
        values = parts.pop(name).values()
        indices = config.get("trainable_token_indices") or config.get("token_indices") or []
        if isinstance(indices, dict):
            indices = next((ids for layer, ids in indices.items() if module.endswith(layer)), [])
        if values.ndim != 2 or len(values) != len(indices) or len(set(indices)) < len(indices):
            raise _FaultError(
                f"has rows of shape {list(values.shape)} for the tokens {indices[:8]}"
            )
        yield Entry(f"{module}.weight", Rows(tuple(indices), values))

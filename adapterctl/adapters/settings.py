"""PEFT's adapter_config.json: which fields matter, and which values stand in a merge's way."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

from adapterctl.adapters import methods, patterns
from adapterctl.adapters.updates import Scaling
from adapterctl.documents import Json
from adapterctl.errors import InputError

BEHAVIOUR: Json = {
    "r": 8,
    "lora_alpha": 8,
    "rank_pattern": None,
    "alpha_pattern": None,
    "use_rslora": False,
    "use_dora": False,
    "lora_bias": False,
    "target_parameters": None,
    "trainable_token_indices": None,
    "token_indices": None,
    "ensure_weight_tying": False,
    "init_r": 12,
}
"""The fields that, with the tensors, decide what an adapter does; and PEFT's defaults for them."""

DESCRIPTIVE = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "runtime_config"),
}
"""Fields that every method has, and that say where it came from."""

SETTLED = {
    # The tensors show what these selected.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "feedforward_modules", "fan_in_fan_out", "modules_to_tie"),
    "target_modules_to_tie",
    # These steer training only. `initialisations` deals with those that alter the base.
    *("lora_dropout", "init_lora_weights", "init_ia3_weights", "init_weights", "loftq_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("monteclora_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("merge_weights", "target_r", "tinit", "tfinal", "deltaT", "beta1", "beta2"),
    *("orth_reg_weight", "total_step"),
}

UNMERGEABLE = {
    "alora_invocation_tokens": "aLoRA acts only after its invocation tokens, as no weight can",
    "arrow_config": "Arrow routes each token among several adapters",
    "use_qalora": "QALoRA pools the inputs of a GPTQ base",
    "layer_replication": "its layers belong to a deeper stack than the base has",
    "kasa_config": "KaSA was trained on an SVD-truncated base",
    "use_bdlora": "BD-LoRA stores packed block-diagonal factors",
    "enable_lora": "PEFT 0.2's MergedLinear stores grouped factors",
}

_KNOWN = {*BEHAVIOUR, *DESCRIPTIVE, *SETTLED, *UNMERGEABLE}

HARMLESS_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
"""Values of init_lora_weights that leave the base as it is."""


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30 and math.isfinite(value)


def _is_rank(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 31


def _is_list(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _is_regex(value: Any) -> bool:
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError, TypeError):
        return False
    return True


def _is_patterns(value: Any, check: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(
        check(given) and (patterns.is_literal(key) or _is_regex(patterns.at_end(key)))
        for key, given in value.items()
    )


def _is_indices(value: Any) -> bool:
    return all(_is_list(v, int) for v in (value.values() if isinstance(value, dict) else [value]))


_Rule = tuple[Callable[[Any], bool], str]
_TEXT: _Rule = (lambda value: isinstance(value, str) and "\0" not in value, "text")
_FLAG: _Rule = (lambda value: isinstance(value, bool), "true or false")
_NAMES: _Rule = (lambda value: _is_list(value, str), "a list of names")
_RANK: _Rule = (_is_rank, "a positive whole number")
_COMMON_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("task_type", "base_model_name_or_path", "revision", "peft_version"), _TEXT),
    "auto_mapping": (
        lambda value: (
            isinstance(value, dict) and isinstance(value.get("base_model_class", ""), str)
        ),
        "an object that names a class",
    ),
    "modules_to_save": _NAMES,
    **dict.fromkeys(
        ("target_modules", "exclude_modules"),
        (lambda value: _is_list(value, str) or _is_regex(value), "names or a regular expression"),
    ),
    "layers_to_transform": (lambda v: type(v) is int or _is_list(v, int), "the numbers of layers"),
}
_OWN_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying"), _FLAG),
    **dict.fromkeys(("r", "init_r"), _RANK),
    "lora_alpha": (_is_number, "a number"),
    "alpha_pattern": (lambda v: _is_patterns(v, _is_number), "regular expressions with numbers"),
    "target_parameters": _NAMES,
    "trainable_token_indices": (_is_indices, "token ids"),
    "token_indices": (lambda value: _is_list(value, int), "a list of token ids"),
}
_RANK_PATTERN: _Rule = (lambda v: _is_patterns(v, _is_rank), "regular expressions with ranks")


def validate(config: Json, where: str) -> None:
    method = config.get("peft_type")
    if not isinstance(method, str):
        likely = " It is a model's config.json under another name." * ("model_type" in config)
        raise InputError(
            f"{where} is not an adapter's config: it has no peft_type.{likely}",
            hint="Save the adapter again with the PEFT model's save_pretrained.",
        )
    rules = _COMMON_RULES | (_OWN_RULES if method in methods.OWN else {})
    rules |= (
        {"rank_pattern": _RANK_PATTERN} if method in methods.OWN and method != "ADALORA" else {}
    )
    problems = [
        f"{name} must be {wanted}, not {str(config[name])[:60]!r}."
        for name, (check, wanted) in rules.items()
        if name in config and (config[name] is not None or name in ("r", "lora_alpha"))
        if not check(config[name])
    ]
    if problems:
        raise InputError(f"{where} has invalid settings.", problems)


def setting(config: Json, name: str) -> Any:
    value = config.get(name)
    return BEHAVIOUR[name] if value is None else value


def scaling(config: Json) -> Scaling:
    return Scaling(
        rank=setting(config, "r"),
        alpha=setting(config, "lora_alpha"),
        rank_pattern=config.get("rank_pattern") or {},
        alpha_pattern=config.get("alpha_pattern") or {},
        stabilised=setting(config, "use_rslora"),
    )


def unknown_field(name: str, value: object) -> str:
    return (
        f"Its config sets {name} to {str(value)[:60]}, which adapterctl does not know. "
        f"If that does not change the weights, pass --ignore-field {name}."
    )


def changes_only_weights(config: Json) -> bool:
    """Whether some change of the base's weights equals it, and the reader knows which."""
    return not methods.obstacle(config["peft_type"]) and not any(map(config.get, UNMERGEABLE))


def obstacles(config: Json) -> list[str]:
    method = config["peft_type"]
    if reason := methods.obstacle(method):
        return [reason]
    if method not in methods.OWN:
        return []
    return [
        *(f"It sets {name}: {reason}." for name, reason in UNMERGEABLE.items() if config.get(name)),
        *(unknown_field(name, v) for name, v in config.items() if v and name not in _KNOWN),
    ]


def without(config: Json, ignored: Collection[str]) -> Json:
    """The config less the fields that the user vouches for. Those we know can't be waved off."""
    return {name: value for name, value in config.items() if name in _KNOWN or name not in ignored}


def identity(config: Json) -> list[object]:
    """The settings that go into an adapter's digest. Pattern order counts; defaults do not."""
    own = config["peft_type"] in methods.OWN
    found: Json = {}
    for name, value in config.items():
        if name in DESCRIPTIVE or (name in SETTLED and (own or name.endswith("_modules"))):
            continue
        if own and (value in (None, {}, []) or value == BEHAVIOUR.get(name, False)):
            continue
        if _is_list(value, str):  # PEFT keeps these as sets, and saves them in any order.
            value = sorted(value)
        found[name] = float(value) if _is_number(value) else value
    start = str(config.get("init_lora_weights", True)).lower()
    if start not in HARMLESS_STARTS:
        found["init_lora_weights"] = start
    return [config["peft_type"], *sorted(found.items())]

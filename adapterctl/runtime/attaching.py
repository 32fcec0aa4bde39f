"""Attach adapters to a model with PEFT: their own values and settings, under repaired names."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import get_pattern_key

from adapterctl.adapters import experts, initialisations, keys, settings
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding, Bound
from adapterctl.adapters.entries import BASE_KEY
from adapterctl.adapters.keys import PEFT_PREFIX
from adapterctl.adapters.peft_layers import STANDARD_LAYERS, load_all, peft_config, to_torch
from adapterctl.adapters.updates import Gain, LowRank, OnParameter, Replacement, Rows
from adapterctl.documents import Json
from adapterctl.errors import InputError


@dataclass(frozen=True, slots=True)
class Attachment:
    binding: Binding
    weight: float
    initial: Adapter | None


def attach(model: Any, attachments: Sequence[Attachment]) -> None:
    """Make ``model`` behave as the base with these adapters, each at its weight."""
    if len(attachments) == 1 and attachments[0].weight == 1:
        _attach_one(model, attachments[0])
        return
    # PEFT can't weigh or mix most methods. So each adapter gets a twin of the model, sharing its
    # weights, and every module adds the weighted differences that its twins make.
    twins: dict[str, list[tuple[float, torch.nn.Module]]] = {}
    for attachment in attachments:
        twin = twin_of(model, attachment.binding)
        _attach_one(twin, attachment)
        for path in _changed_modules(model, twin):
            twins.setdefault(path, []).append((attachment.weight, twin.get_submodule(path)))
    for path, found in twins.items():
        model.get_submodule(path).register_forward_hook(partial(_blend, found), with_kwargs=True)


def twin_of(model: Any, binding: Binding) -> Any:
    altered = initialisations.alters_base(binding.adapter)
    written = {
        id(model.get_parameter_or_buffer(bound.place.parameter))
        for bound in binding.bound
        if altered or isinstance(bound.update, Replacement) or _is_direct(model, binding, bound)
    }
    shared = {id(t): t for t in (*model.parameters(), *model.buffers()) if id(t) not in written}
    return copy.deepcopy(model, shared)


def _changed_modules(model: Any, twin: Any) -> list[str]:
    changed: list[str] = []
    for path, module in model.named_modules():
        if any(path.startswith(f"{outer}.") for outer in changed[-1:]):
            continue
        other = twin.get_submodule(path)
        own = module.named_parameters(recurse=False)
        if type(other) is not type(module) or any(getattr(other, n) is not p for n, p in own):
            changed.append(path)
    return changed


def _blend(twins: list[tuple[float, Any]], _: Any, args: Any, kwargs: Any, output: Any) -> Any:
    return output + sum(weight * (twin(*args, **kwargs) - output) for weight, twin in twins)


def _attach_one(model: Any, attachment: Attachment) -> None:
    binding, adapter = attachment.binding, attachment.binding.adapter
    handed = []
    for bound in binding.bound:
        if _is_direct(model, binding, bound):
            _apply_directly(model, binding, bound)
        else:
            handed.append(bound)
    if not handed:
        return
    try:
        config = peft_config(adapter.config, **_settings(adapter, handed, attachment.initial))
        wrapped = peft.get_peft_model(model, config).eval()
        if attachment.initial:
            load_all(wrapped, _state(attachment.initial, handed))
            layers: list[Any] = [m for m in model.modules() if isinstance(m, BaseTunerLayer)]
            for layer in layers:
                layer.get_base_layer().weight.data -= layer.get_delta_weight("default")
        load_all(wrapped, _state(adapter, handed))
    except Exception as error:  # Each method fails in its own way.
        raise InputError(f"PEFT can't attach {adapter.label}: {error}") from error


def _is_direct(model: Any, binding: Binding, bound: Bound) -> bool:
    """Whether to change the weight in torch: saved base weights, and layouts that PEFT has lost.

    Those are per-expert modules, which transformers 5 fuses, and PEFT 0.18's swapped factors.
    """
    update, name = bound.entry.update, bound.place.parameter
    if isinstance(update, Replacement):
        return not (update.own_copy and bound.place.is_whole)
    if isinstance(update, OnParameter):
        return experts.is_swapped(update, binding.parameter(name), binding.adapter.config)
    module = model.get_submodule(bound.place.module)
    return not (bound.place.is_whole and isinstance(module, STANDARD_LAYERS))


def _apply_directly(model: Any, binding: Binding, bound: Bound) -> None:
    place, update = bound.place, bound.update
    weight = model.get_parameter_or_buffer(place.parameter).data
    weight = weight if place.expert is None else weight[place.expert]
    if not isinstance(update, Replacement) and binding.parameter(place.parameter).is_transposed:
        weight = weight.T
    weight = weight.chunk(place.parts)[place.part] if place.parts > 1 else weight
    if isinstance(update, Replacement):
        weight.copy_(to_torch(update.tensor))
    elif isinstance(update, Gain):
        weight *= torch.tensor(update.factors[:, None] if update.side == "out" else update.factors)
    elif isinstance(update, LowRank) and not initialisations.alters_base(binding.adapter):
        weight += update.scale * torch.tensor(update.up) @ torch.tensor(update.down)
        if update.magnitude is not None:
            weight *= (torch.tensor(update.magnitude) / weight.norm(dim=1))[:, None]
    else:
        raise InputError(f"PEFT can't attach {bound.entry.target} to this version of the model.")


def _settings(adapter: Adapter, handed: list[Bound], initial: Adapter | None) -> Json:
    """Settings that select exactly the modules that have tensors, by the model's names."""
    config = adapter.config

    def having(*kinds: type) -> list[Bound]:
        return [bound for bound in handed if isinstance(bound.entry.update, kinds)]

    fused, tokens, saved = (
        having(OnParameter),
        having(Rows),
        {b.place.module for b in having(Replacement)},
    )
    own_method = adapter.method == "TRAINABLE_TOKENS"
    layers = {
        bound.entry.module: bound.place.module
        for bound in handed
        if not isinstance(
            bound.entry.update, (OnParameter, Replacement, *(() if own_method else (Rows,)))
        )
    }
    changes: Json = {
        "task_type": None,
        "inference_mode": True,
        "lora_dropout": 0.0,
        "ensure_weight_tying": False,  # PEFT saved such an update under each of the tied names.
        "bias": "none",  # Saved biases went straight into the base.
        "target_modules": sorted(layers.values()),
        "target_parameters": sorted({bound.place.parameter for bound in fused}) or None,
        "modules_to_save": [m for m in saved if not any(m.startswith(f"{o}.") for o in saved)]
        or None,
        "trainable_token_indices": {
            b.place.module: list(b.update.indices) for b in tokens if isinstance(b.update, Rows)
        }
        or None,
        "feedforward_modules": [
            b.place.module for b in handed if isinstance(b.update, Gain) and b.update.side == "in"
        ],
        **dict.fromkeys(
            ("exclude_modules", "layers_to_transform", "layers_pattern", "megatron_config")
        ),
        **dict.fromkeys(("eva_config", "corda_config", "astra_config", "lora_ga_config")),
        **dict.fromkeys(("velora_config", "monteclora_config")),
    }
    if initial or adapter.initialisation in settings.HARMLESS_STARTS:
        changes["init_lora_weights"] = True
    names = layers | {bound.place.parameter: bound.place.parameter for bound in fused}
    for field in ("rank_pattern", "alpha_pattern"):
        if patterns := config.get(field):
            changes[field] = _renamed_patterns(adapter.method, patterns, names)
    return changes


def _renamed_patterns(method: str, patterns: Json, names: dict[str, str]) -> Json:
    if method == "ADALORA":  # Its keys are tensor names, not patterns.
        found = {old: next((k for k in patterns if f"{old}.lora_E" in k), None) for old in names}
        return {f"{names[old]}.lora_E": patterns[key] for old, key in found.items() if key}
    if all(old == new for old, new in names.items()):
        return patterns
    matched = {new: get_pattern_key(list(patterns), old) for old, new in names.items()}
    return {f"^{re.escape(new)}": patterns[key] for new, key in matched.items() if key in patterns}


def _state(adapter: Adapter, handed: list[Bound]) -> dict[str, torch.Tensor]:
    modules, state = {}, {}
    for bound in handed:
        update = bound.entry.update
        if isinstance(update, Replacement):
            state[PEFT_PREFIX + bound.place.parameter] = to_torch(update.tensor)
        else:
            depth = update.depth if isinstance(update, OnParameter) else 0
            modules[bound.entry.module] = bound.place.module + ".base_layer" * depth
    whole = {e.target for e in adapter.entries if isinstance(e.update, Replacement)}
    for key, tensor in adapter.tensors.items():
        if key.startswith("base_model."):  # Shared by all modules.
            state[key] = to_torch(tensor)
        elif not (key in whole or keys.is_leftover(key) or BASE_KEY.fullmatch(key)) and (
            old := next((prefix for prefix in keys.prefixes(key) if prefix in modules), None)
        ):
            state[PEFT_PREFIX + modules[old] + key.removeprefix(old)] = to_torch(tensor)
    return state

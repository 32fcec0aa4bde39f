"""LoRA layers in PEFT's format."""

import re
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from adapterctl.adapters import checks, folders, initialisations, provenance, settings, targets
from adapterctl.adapters.keys import PEFT_PREFIX, repair
from adapterctl.adapters.reading import read_adapter
from adapterctl.adapters.updates import Entry, LowRank
from adapterctl.checkpoints.bitsandbytes import CONFIG_KEY
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.documents import Json, render
from adapterctl.errors import InputError, some
from adapterctl.nn import linears, models
from adapterctl.nn.lora import LoRALinear
from adapterctl.nn.models import Model
from adapterctl.parallel import Workers
from adapterctl.paths import expanded


def adapter_files(
    config: Json, tensors: Mapping[str, Tensor], weights: str = folders.WEIGHTS[0]
) -> dict[str, bytes]:
    state = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    data = safetensors.torch.save(state, {"format": "pt"})
    return {weights: data, folders.CONFIG: render(config)}


def lora_files(model: nn.Module, **fields: object) -> dict[str, bytes]:
    """What PEFT would save. ``fields`` go into the config."""
    layers = {_as_built(name): layer for name, layer in models.lora_layers(model).items()}
    kinds = {(m.rslora, m.lora_magnitude_vector is not None) for m in layers.values()}
    if len(kinds) != 1:
        raise ValueError("An adapter needs LoRA layers, which must agree on rslora and dora.")
    (rslora, dora), first = kinds.pop(), next(iter(layers.values()))
    others = {_as_built(name) for name, _ in model.named_modules()} - layers.keys()
    exact = {f"^{re.escape(name)}": layer for name, layer in layers.items()}
    config = {
        "peft_type": "LORA",
        "task_type": None,
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "auto_mapping": {
            "base_model_class": type(model).__name__,
            "parent_library": type(model).__module__,
        },
        "inference_mode": True,
        "target_modules": _target_modules(list(layers), others),
        "r": first.r,
        "lora_alpha": first.alpha,
        "rank_pattern": {name: m.r for name, m in exact.items() if m.r != first.r},
        "alpha_pattern": {name: m.alpha for name, m in exact.items() if m.alpha != first.alpha},
        "lora_dropout": first.dropout.p,
        "use_rslora": rslora,
        "use_dora": dora,
        "fan_in_fan_out": linears.is_transposed(first.base),
    }
    tensors = {
        PEFT_PREFIX + _as_built(key) + ".weight" * (tensor.ndim == 2): tensor
        for key, tensor in models.lora_state_dict(model).items()
    }
    return adapter_files(config | fields, tensors)


def _target_modules(layers: list[str], others: set[str]) -> list[str] | str:
    """PEFT takes a list as ends of names, and text as a pattern for whole ones."""
    for names in (targets.leaves(layers), layers):
        ends = tuple(f".{name}" for name in names)
        if not any(f".{other}".endswith(ends) for other in others):
            return names
    return "|".join(map(re.escape, layers))


def _as_built(name: str) -> str:
    """Without what compiling or checkpointing a block adds. PEFT would skip such a tensor."""
    return repair([dotted := f".{name}."]).keys[dotted].strip(".")


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def save_lora(model: nn.Module, folder: Location, **fields: object) -> None:
    """Write the adapter for PEFT and adapterctl to read. ``fields`` go into its config.

    If anything else in the model is trainable, this saves the LoRA and then raises ValueError.
    """
    model = _unwrapped(model)
    files = lora_files(model, **fields)
    # PEFT's config has no place to say that the base was quantised, and a merge needs to know.
    config: Any = getattr(model, "config", None)
    declared = config.to_dict()[CONFIG_KEY] if hasattr(config, CONFIG_KEY) else None
    training = provenance.from_settings(declared or {}, "") or provenance.Training(None, "")
    files[provenance.OWN_FILE] = render(training.as_json())
    (path := expanded(folder)).mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (partial := path / f".{name}.partial").write_bytes(data)
        partial.replace(path / name)
    own = models.lora_state_dict(model)
    if lost := [
        name for name, p in model.named_parameters() if p.requires_grad and name not in own
    ]:
        raise ValueError(
            f"Saved the LoRA layers, but not these trainable parameters: {some(lost)}. Save them "
            "yourself, and freeze them with mark_only_lora_trainable before save_lora."
        )


def load_lora(model: Model, adapter: Location) -> Model:
    """Put a saved LoRA or DoRA adapter on a model, in place, and freeze the rest.

    Unless every tensor has its place, this raises InputError and leaves the model as it was.
    """
    with Workers() as workers:
        found = read_adapter(adapter, workers)
    wrapped = models.lora_layers(inner := _unwrapped(model))
    bases = models.linear_layers(inner) | {name: layer.base for name, layer in wrapped.items()}
    problems = [*found.obstacles, *(p for p in found.problems if p != checks.IDLE)]
    if found.method != "LORA" or initialisations.alters_base(found):
        problems.append("It is not plain LoRA or DoRA on an unaltered base.")
    problems += filter(None, (_misfit(entry, bases.get(entry.module)) for entry in found.entries))
    named = {entry.module for entry in found.entries}
    problems += [f"It lacks {name}, which has an adapter." for name in wrapped.keys() - named]
    if problems:
        raise InputError(f"Can't load {found.label} into this model.", problems)

    linears.forbid_repacking(model)
    for layer in wrapped.values():
        layer.unmerge()
    scaling, dropout = settings.scaling(found.config), found.config.get("lora_dropout") or 0.0
    for entry in found.entries:
        name, update = entry.module, entry.update
        assert isinstance(update, LowRank)
        layer = LoRALinear(
            wrapped[name].base if name in wrapped else bases[name],
            update.rank,
            scaling.alpha_of(name),
            dropout,
            rslora=scaling.stabilised,
            dora=update.magnitude is not None,
        )
        held = dict(wrapped[name].named_parameters()) if name in wrapped else {}
        saved = (update.down, update.up, update.magnitude)
        for (key, new), values in zip(layer.named_parameters(recurse=False), saved, strict=False):
            # An optimiser may hold the old parameter, and would go on without effect.
            kept = held[key] if key in held and held[key].shape == new.shape else new
            kept.data.copy_(torch.tensor(values))
            setattr(layer, key, kept)
        inner.set_submodule(name, layer)
    models.mark_only_lora_trainable(model)
    return model


def _misfit(entry: Entry, base: nn.Module | None) -> str | None:
    if base is None or not isinstance(entry.update, LowRank):
        return f"{entry.target} is not LoRA on one of the model's linear layers."
    shape, wanted = (len(entry.update.up), entry.update.down.shape[1]), linears.features(base)
    return None if shape == wanted else f"{entry.module} is {shape} in it, and {wanted} here."

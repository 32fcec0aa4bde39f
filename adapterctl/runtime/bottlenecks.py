"""Bottleneck adapters in AdapterHub's file format, run by `nn`."""

import math
import re
from typing import Any

import torch

from adapterctl import nn
from adapterctl.adapters import folders
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.peft_layers import to_torch
from adapterctl.errors import InputError
from adapterctl.nn.saving import adapter_files

Bottlenecks = dict[tuple[str, str], nn.BottleneckAdapter]

_WEIGHTS = folders.WEIGHTS[3]
_NAME = "default"
_NAMED = re.compile(r"(?<=_adapters\.adapters\.)[^.]+")
_FORM = {
    "mh_adapter": True,
    "output_adapter": True,
    "non_linearity": "gelu",
    "original_ln_before": False,
    "original_ln_after": True,
    "residual_before_ln": True,
    "scaling": 1.0,
}
"""AdapterHub's settings for what `nn.BottleneckAdapter` computes."""
_UNSET = ("is_parallel", "ln_before", "ln_after", "use_gating", "phm_layer", "inv_adapter")


def _parameters(bottlenecks: Bottlenecks) -> dict[str, torch.Tensor]:
    return {
        f"{block}.{kind}_adapters.adapters.{_NAME}.{part}.{leaf}": parameter
        for (block, kind), adapter in bottlenecks.items()
        for part, layer in (("adapter_down.0", adapter.down), ("adapter_up", adapter.up))
        for leaf, parameter in layer.named_parameters()
    }


def files(model: Any, bottlenecks: Bottlenecks, base: str) -> dict[str, bytes]:
    size, width = next(iter(bottlenecks.values())).down.weight.shape
    # AdapterHub floors width / factor to get the size back.
    factor = math.nextafter(width / size, 0) if width % size else width // size
    config = {
        "name": _NAME,
        "model_name": base,
        "model_class": type(model).__name__,
        "model_type": model.config.model_type,
        "hidden_size": width,
        "config": _FORM | {"reduction_factor": factor},
    }
    return adapter_files(config, _parameters(bottlenecks), _WEIGHTS)


def attach(model: Any, adapter: Adapter) -> None:
    """Raises InputError for any of AdapterHub's other forms, and for a tensor out of place."""
    given = {"scaling": 1.0} | adapter.config.get("config", {})
    if differing := [
        f"Its {name} is {given.get(name)}, not {wanted}."
        for name, wanted in (_FORM | dict.fromkeys(_UNSET, False)).items()
        if (given.get(name) or False) != wanted
    ]:
        raise InputError(
            f"{adapter.label} is not the form of bottleneck that adapterctl runs.",
            differing,
            "Score it elsewhere, and use `adapterctl eval record`.",
        )
    saved = {_NAMED.sub(_NAME, key): tensor for key, tensor in adapter.tensors.items()}
    size = next((t.shape[0] for key, t in saved.items() if key.endswith("down.0.bias")), 1)
    parameters = _parameters(nn.apply_bottlenecks(model, size))
    found = {key: tensor.shape for key, tensor in saved.items()}
    wanted = {key: tuple(parameter.shape) for key, parameter in parameters.items()}
    if found != wanted or len(saved) < len(adapter.tensors):
        misfits = sorted({key for key, _ in found.items() ^ wanted.items()})
        problems = [
            f"{key} is {found.get(key, 'absent')} in it, and {wanted.get(key, 'absent')} here."
            for key in misfits
        ]
        raise InputError(f"{adapter.label} does not fit its base.", problems)
    for key, parameter in parameters.items():
        parameter.data.copy_(to_torch(saved[key]))

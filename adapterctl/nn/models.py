"""Put LoRA layers into a model, and work with all of them at once."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

from adapterctl.adapters import targets
from adapterctl.nn import linears
from adapterctl.nn.bottleneck import AdaptedSublayer
from adapterctl.nn.lora import LoRALinear

Model = TypeVar("Model", bound=nn.Module)


class Counts(NamedTuple):
    trainable: int
    total: int


def apply_lora(
    model: Model,
    r: int,
    alpha: float,
    target_names: targets.Targets = targets.ALL_LINEAR,
    dropout: float = 0.0,
    *,
    rslora: bool = False,
    dora: bool = False,
) -> Model:
    """Wrap the linear layers whose names end in ``target_names``, in place, and freeze the rest.

    "all-linear" is every one but a transformers model's output layer. A name that matches nothing
    raises ValueError.
    """
    layers = linear_layers(model)
    linears.forbid_repacking(model)
    for name in targets.select(layers, target_names, head_of(model)):
        wrapped = LoRALinear(layers[name], r, alpha, dropout, rslora=rslora, dora=dora)
        model.set_submodule(name, wrapped)
    mark_only_lora_trainable(model)
    return model


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those that have no adapter yet.

    A layer that stands in two places is adapted in the first, as in PEFT. It is given as a twin
    with the same weights, or a merge there would change the other place too.
    """
    taken = {layer.base for layer in lora_layers(model).values()}
    places = Counter(child for parent in model.modules() for child in parent._modules.values())
    return {
        name: _twin(layer) if places[layer] > 1 else layer
        for name, layer in model.named_modules()
        if name and linears.is_linear(layer) and layer not in taken
    }


def _twin(layer: nn.Module) -> nn.Module:
    twin = copy.copy(layer)
    twin._parameters = dict(layer._parameters)
    return twin


def head_of(model: nn.Module) -> str | None:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return next((name for name, module in model.named_modules() if module is head), None)


def lora_layers(model: nn.Module) -> dict[str, LoRALinear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, LoRALinear)}


def _lora_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for name, layer in lora_layers(model).items():
        yield from layer.named_parameters(name, recurse=False)


def mark_only_lora_trainable(model: nn.Module) -> None:
    model.requires_grad_(False)
    for _, parameter in _lora_parameters(model):
        parameter.requires_grad_(True)


def lora_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The adapter's part of ``model.state_dict()``."""
    return {name: parameter.detach() for name, parameter in _lora_parameters(model)}


def count_parameters(model: nn.Module) -> Counts:
    """A tied weight counts once, and a 4-bit one by its values rather than its bytes."""

    def size(parameter: Tensor) -> int:
        packed = getattr(parameter, "quant_state", None)
        return int((packed or parameter).shape.numel())

    parameters = list(model.parameters())
    return Counts(sum(size(p) for p in parameters if p.requires_grad), sum(map(size, parameters)))


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    """Within this, a model with LoRA layers or bottlenecks is its base."""
    layers = [m for m in model.modules() if isinstance(m, LoRALinear | AdaptedSublayer)]
    if any(isinstance(layer, LoRALinear) and layer.merged for layer in layers):
        raise ValueError("A merged adapter can't be switched off. Call unmerge() first.")
    before = [layer.enabled for layer in layers]
    for layer in layers:
        layer.enabled = False
    try:
        yield
    finally:
        for layer, enabled in zip(layers, before, strict=True):
            layer.enabled = enabled

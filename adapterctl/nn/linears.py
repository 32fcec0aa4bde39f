"""The layers that LoRA wraps: nn.Linear, GPT-2's Conv1D, and bitsandbytes' Linear4bit.

They are told apart by their names and attributes, so that neither of those libraries is imported.
"""

from typing import Any

import torch
from torch import Tensor, nn


def is_transposed(layer: nn.Module) -> bool:
    """Conv1D stores its weight as (in, out)."""
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__) and hasattr(layer, "nf")


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_transposed(layer)


def is_4bit(layer: nn.Module) -> bool:
    return hasattr(getattr(layer, "weight", None), "quant_state")


def features(layer: Any) -> tuple[int, int]:
    """Its outputs and inputs."""
    return (layer.nf, layer.nx) if is_transposed(layer) else (layer.out_features, layer.in_features)


def oriented(layer: nn.Module, matrix: Tensor) -> Tensor:
    """From (out, in) to the way that the layer stores it, or back."""
    return matrix.T if is_transposed(layer) else matrix


def float_weight(layer: Any) -> Tensor:
    """The weight that it multiplies by, as (out, in)."""
    if not is_4bit(layer):
        return oriented(layer, layer.weight)
    from bitsandbytes.functional import dequantize_4bit

    decoded: Tensor = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return decoded


def adapter_options(layer: Any) -> dict[str, Any]:
    """On its device, and at least float32: an optimiser's small steps round away in 16 bits."""
    dtype = torch.float64 if layer.weight.dtype == torch.float64 else torch.float32
    return {"device": layer.weight.device, "dtype": dtype}


def freeze(layer: Any) -> None:
    if not is_linear(layer) or not (is_4bit(layer) or layer.weight.is_floating_point()):
        raise TypeError(f"LoRA wraps Linear, Conv1D and Linear4bit, not {type(layer).__name__}.")
    forbid_repacking(layer)
    layer.requires_grad_(False)


def forbid_repacking(model: nn.Module) -> None:
    """On some processors, Linear4bit repacks its weight in place at its first pass in eval mode.

    After that it decodes to garbage and passes no gradient back, and there is no exact way back.
    """
    layers: list[Any] = list(filter(is_4bit, model.modules()))
    for layer in layers:
        if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
            raise ValueError(
                "bitsandbytes has repacked this model's 4-bit weights for inference. "
                "Load it again, and add the adapter before you run it."
            )
        layer.support_avx512bf16_for_cpu = False

"""A model's quantised weights as floats, by bitsandbytes' own routines.

No quantised layer is ever run: on some processors its first forward pass repacks the weights, and
they decode to garbage from then on.
"""

from collections.abc import Iterable
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes import functional
from transformers.pytorch_utils import Conv1D

from adapterctl.checkpoints.bitsandbytes import Scheme


def decode_layers(model: Any, dtype: torch.dtype) -> None:
    """Swap each quantised layer for a float32 one. int8 decodes to ``dtype``, having no record."""
    for path in [path for path, _ in model.named_modules()]:
        layer: Any = model.get_submodule(path)
        if not isinstance(layer, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt):
            continue
        weight = _decoded(layer.weight, dtype).float()
        with torch.device("meta"):
            plain: Any = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            if issubclass(layer.source_cls, Conv1D):
                plain, weight = Conv1D(layer.out_features, layer.in_features), weight.T.contiguous()
        plain.weight, plain.bias = torch.nn.Parameter(weight), layer.bias
        model.set_submodule(path, plain)


def _decoded(weight: Any, dtype: torch.dtype) -> torch.Tensor:
    values: torch.Tensor
    if getattr(weight, "SCB", None) is not None:
        values = functional.int8_vectorwise_dequant(weight.data, weight.SCB).to(dtype)
    elif getattr(weight, "quant_state", None) is not None:
        values = functional.dequantize_4bit(weight.data, weight.quant_state)
    else:
        raise ValueError("its config declares a layer quantised that is stored as floats")
    return values


def round_trip(model: Any, names: Iterable[str], scheme: Scheme, dtype: torch.dtype) -> None:
    """Give these weights the values that loading in ``dtype`` under ``scheme`` leaves them with."""
    for name in names:
        module = model.get_submodule(name.rpartition(".")[0])
        weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        values = weight.to(dtype).contiguous()
        packed: Any
        if scheme.kind == "int8":
            packed = bnb.nn.Int8Params(values, requires_grad=False, has_fp16_weights=False)
        else:
            packed = bnb.nn.Params4bit(
                values,
                requires_grad=False,
                blocksize=scheme.block_size,
                compress_statistics=scheme.double,
                quant_type=scheme.kind,
            )
        weight.copy_(_decoded(packed.to("cpu"), dtype))

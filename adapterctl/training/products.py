"""Run a frozen base's matrix products in oneDNN, in both directions.

torch's own choice on x86 is MKL, which is half as fast on AMD's processors. oneDNN's operator has
no gradient, but a frozen layer needs only its input's, and that is one more product.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> Any:
        ctx.weight = weight
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, None, _product(gradient, ctx.weight.T, None)


def use_onednn(model: Any) -> None:
    on_x86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if on_x86 and model.device.type == "cpu" and model.dtype == torch.float32:
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and not layer.weight.requires_grad:
                layer.forward = partial(_FrozenProduct.apply, layer.weight, layer.bias)  # type: ignore[method-assign]

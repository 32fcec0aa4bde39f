"""Run a frozen base's matrix products in oneDNN, in both directions.

oneDNN's operator has no gradient, but a frozen layer needs only its input's: one more product.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from adapterctl.runtime import onednn


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> Any:
        ctx.weight = weight
        return onednn.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, None, onednn.linear(gradient, ctx.weight.T)


def use_onednn(model: Any) -> None:
    if onednn.suits(model.device) and model.dtype == torch.float32:
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and not layer.weight.requires_grad:
                layer.forward = partial(_FrozenProduct.apply, layer.weight, layer.bias)  # type: ignore[method-assign]

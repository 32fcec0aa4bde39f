"""Float32 matrix products in oneDNN, as `torch.compile` runs them on a CPU.

torch's own choice on x86 is MKL, which is half as fast on AMD's processors.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def suits(device: torch.device) -> bool:
    on_x86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(on_x86) and device.type == "cpu"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def products(device: torch.device) -> AbstractContextManager[Any]:
    """Within it, linear layers run in oneDNN, if that suits the device."""
    return _Products() if suits(device) else nullcontext()


class _Products(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs and args[0].numel():
            inputs, weight = args[:2]
            if inputs.dtype == weight.dtype == torch.float32 and weight.ndim == 2:
                return linear(*args)
        return func(*args, **kwargs or {})

"""Move a model's weights at random by as much as rounding does, to see what rounding explains."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from adapterctl.checkpoints.bitsandbytes import Scheme

_AT_A_TIME = 1 << 22
_GAPS = {"nf4": 0.125, "fp4": 0.2, "int8": 1 / 127}  # Between levels, for a scale of 1.
_NESTED_ERROR = 0.01  # Of a scale that is itself quantised.


def jitter_floats(model: Any, names: Iterable[str], dtype: torch.dtype, unbiased: bool) -> None:
    kind = torch.finfo(dtype)
    step = kind.eps * (2**0.5 if unbiased else 1.0)  # Unbiased rounding has twice the variance.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in sorted(parameters.keys() & names):
        for values in parameters[name].data.view(-1).split(_AT_A_TIME):
            binades = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
            values.addcmul_(torch.rand_like(values) - 0.5, binades.clamp(min=kind.tiny), value=step)


def jitter_codes(module: Any, scheme: Scheme, effect: torch.Tensor | None) -> None:
    """``effect`` is the update's on unit inputs, given when the weights started on their levels."""
    weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
    block = weight.shape[1] if scheme.kind == "int8" else scheme.block_size
    magnitudes = torch.nn.functional.pad(weight.abs().flatten(), (0, -weight.numel() % block))
    scales = magnitudes.view(-1, block).amax(1)
    gaps = scales * _GAPS[scheme.kind]
    variances = gaps**2 / 6
    if effect is not None:
        # A weight on its level moves one gap, as often as the update is a share of that gap.
        variances = variances.minimum(gaps * (effect.square().mean() / weight.shape[1]).sqrt())
    variances += (scales * _NESTED_ERROR * scheme.double / 3) ** 2
    spreads = variances.sqrt().repeat_interleave(block)[: weight.numel()].view(weight.shape)
    weight.addcmul_(torch.randn(weight.shape), spreads)

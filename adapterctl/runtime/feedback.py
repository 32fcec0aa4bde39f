"""GPTQ-style rounding: the columns still to be rounded make up for each column's error.

No merge offers it. It is here to be measured, because it looks like the careful way to requantise
and loses a QLoRA adapter: weights that start on their levels mostly stay there.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from bitsandbytes import functional
from transformers.pytorch_utils import Conv1D

from adapterctl.adapters.peft_layers import to_torch
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.tensors import Tensor

_DAMPING = 0.01  # Of the Hessian's mean diagonal. Few tokens leave it singular.
_COLUMNS_AT_A_TIME = 64


def requantise(
    model: Any,
    before: Mapping[str, Tensor],
    tokens: torch.Tensor,
    scheme: Scheme,
    dtype: torch.dtype,
) -> float | None:
    """Round a merged model's weights in place, and return the share of the update that is kept.

    ``before`` has the weights to round, by parameter, as they were without the update. Each is
    rounded as the tokens reach it, so it sees the errors of those before it, and only one
    Hessian is ever held.
    """
    waiting = {name: model.get_submodule(name.rpartition(".")[0]) for name in before}
    sums = torch.zeros(2, dtype=torch.float64)  # <W' - W, D> and <D, D>

    def settle(name: str, module: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        if waiting.pop(name, None) is None:  # A layer may run more than once.
            return
        weight, old = module.weight.data, to_torch(before[name])
        if isinstance(module, Conv1D):
            weight, old = weight.T, old.T
        update = weight - old
        inputs = arguments[0].reshape(-1, weight.shape[1])
        weight.copy_(rounded(weight, inputs.T @ inputs, scheme, dtype))
        sums.add_(torch.stack([((weight - old) * update).sum(), update.square().sum()]))

    hooks = [m.register_forward_pre_hook(partial(settle, name)) for name, m in waiting.items()]
    model.base_model(tokens, use_cache=False)  # Without the head, whose logits are the most memory.
    for hook in hooks:
        hook.remove()
    for name, module in list(waiting.items()):  # No token reached these: they get nearest codes.
        settle(name, module, (torch.zeros(0),))
    return float(sums[0] / sums[1]) if sums[1] else None


def rounded(
    weight: torch.Tensor, hessian: torch.Tensor, scheme: Scheme, dtype: torch.dtype
) -> torch.Tensor:
    """What ``weight``, (out, in), decodes to, for inputs X with ``hessian`` = X.T @ X."""
    levels, scales = _grid(weight, scheme)
    edges = (levels[:-1] + levels[1:]) / 2
    shares = _shares(hessian)
    ideal, scales = weight.T.contiguous(), scales.T.contiguous()  # (in, out), as the rest are
    result, errors = torch.empty_like(ideal), torch.empty_like(ideal)
    for start in range(0, len(ideal), _COLUMNS_AT_A_TIME):
        block = slice(start, start + _COLUMNS_AT_A_TIME)
        targets = torch.addmm(ideal[block], shares[block, :start], errors[:start])
        for at, target in enumerate(targets, start):
            target.addmv_(errors[start:at].T, shares[at, start:at])
            # A scale of zero gives NaN here, and then zero whichever level that picks.
            nearest = levels.take(torch.bucketize(target / scales[at], edges))
            result[at] = (nearest * scales[at]).to(dtype)
            torch.sub(ideal[at], result[at], out=errors[at])
    return result.T


def _shares(hessian: torch.Tensor) -> torch.Tensor:
    """Row i has how much of each earlier column's error is added to column i.

    That is L in H = L.T @ diagonal @ L, with L unit lower triangular. It gives GPTQ's result
    without inverting H.
    """
    backwards = hessian.flip(0, 1)
    backwards.diagonal().add_(_DAMPING * float(hessian.diagonal().mean()) or 1.0)
    upper: torch.Tensor = torch.linalg.cholesky(backwards).flip(0, 1)  # H = upper @ upper.T
    return upper.div_(upper.diagonal().clone()).T.contiguous()


def _grid(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels in order, and for each element the scale that bitsandbytes would store."""
    if scheme.kind == "int8":
        return torch.arange(-127, 128) / 127, weight.abs().amax(1, keepdim=True).expand_as(weight)
    _, state = functional.quantize_4bit(
        weight.contiguous(),
        blocksize=scheme.block_size,
        compress_statistics=scheme.double,
        quant_type=scheme.kind,
    )
    scales = state.absmax
    if scheme.double:
        scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
    each = scales.repeat_interleave(scheme.block_size)[: weight.numel()]
    return state.code.sort().values, each.view(weight.shape)

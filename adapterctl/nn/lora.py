"""LoRA: a frozen linear layer, plus a trained update of low rank."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from adapterctl.nn import linears


class LoRALinear(nn.Module):
    """``y = W x + b + scale * B A x``, where only A and B train.

    ``scale`` is ``alpha / r``, or ``alpha / sqrt(r)`` with ``rslora``. With ``dora``, each row of
    ``W + scale * B A`` is also rescaled to a trained length.
    """

    lora_magnitude_vector: nn.Parameter | None

    def __init__(
        self,
        base: nn.Module,
        r: int,
        alpha: float,
        dropout: float = 0.0,
        *,
        rslora: bool = False,
        dora: bool = False,
    ) -> None:
        super().__init__()
        if r < 1:
            raise ValueError(f"The rank must be at least 1, not {r}.")
        linears.freeze(base)
        self.base: Any = base
        self.r, self.alpha, self.rslora = r, alpha, rslora
        self.scale = alpha / (math.sqrt(r) if rslora else r)
        self.dropout = nn.Dropout(dropout)
        self.enabled = True
        self._unmerged: tuple[nn.Module, nn.Parameter] | None = None  # The base, and its weight.

        self.out_features, self.in_features = linears.features(base)
        like = linears.adapter_options(base)
        self.lora_A = nn.Parameter(torch.empty(r, self.in_features, **like))
        self.lora_B = nn.Parameter(torch.zeros(self.out_features, r, **like))
        nn.init.kaiming_uniform_(self.lora_A, a=math.sqrt(5))
        self.lora_magnitude_vector = nn.Parameter(self._row_norms()) if dora else None
        self.train(base.training)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.base(x)  # (..., out)
        if self.merged:
            return y + _gradient_trap(y) if self.training and torch.is_grad_enabled() else y
        if not self.enabled:
            return y
        kept = self.dropout(x)
        if self.lora_magnitude_vector is None:
            return self._plus_update(y, kept)
        # As in PEFT, dropout covers all that DoRA adds, so it costs a second product with the base.
        dropping = self.dropout.training and self.dropout.p > 0
        before = self.base(kept) if dropping else y
        after = self._plus_update(before, kept)
        unbiased = after if self.bias is None else after - self.bias.to(y.dtype)
        added = (self._gains() - 1).to(y.dtype) * unbiased
        return y + (after - before) + added if dropping else after + added

    def _plus_update(self, y: Tensor, x: Tensor) -> Tensor:
        down = linear(x, self.lora_A.to(x.dtype)).reshape(-1, self.r)
        flat, up = y.reshape(-1, self.out_features), self.lora_B.to(x.dtype)
        return flat.addmm(self.scale * down, up.T).view(y.shape).to(y.dtype)

    def delta_weight(self) -> Tensor:
        """What merging adds to the base's weight, in that weight's layout and at least float32."""
        with torch.autocast(self.lora_A.device.type, enabled=False):
            down, up = self._factors()
            delta = up @ down  # (out, in)
        if self.lora_magnitude_vector is not None:
            delta = delta + (self._gains() - 1)[:, None] * (self._frozen_weight() + delta)
        return linears.oriented(self.base, delta)

    @property
    def weight(self) -> Tensor:
        """The adapted weight, for parents such as MultiheadAttention that never call the layer."""
        return self._weight(adapted=self.enabled and not self.merged)

    @property
    def bias(self) -> Tensor | None:
        bias: Tensor | None = self.base.bias
        return bias

    @property
    def merged(self) -> bool:
        return self._unmerged is not None

    @torch.no_grad()
    def merge(self) -> None:
        """Give the base a new weight that holds the update, so that the adapter costs no time.

        The old weight is set aside, never written to. So whatever is tied to it stays as it is,
        and `unmerge` has nothing to subtract. A 4-bit base gives way to a float layer, because
        rounding to four bits would erase the update.
        """
        if self.merged:
            return
        weight, base = self._weight(adapted=True).contiguous(), self.base
        if not isinstance(base.weight, nn.Parameter):
            raise TypeError("Can't merge into a computed weight. Remove its pruning or norm first.")
        self._unmerged = (base, base.weight)
        if linears.is_4bit(base):
            self.base = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
            self.base.bias = base.bias
        self.base.weight = nn.Parameter(weight, requires_grad=False)

    def unmerge(self) -> None:
        if self._unmerged:
            self.base, self.base.weight = self._unmerged
            self._unmerged = None

    def _weight(self, adapted: bool) -> Tensor:
        held = linears.oriented(self.base, linears.float_weight(self.base))
        return (held + self.delta_weight()).to(held.dtype) if adapted else held  # One rounding.

    def _factors(self) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(self.lora_A.dtype, torch.float32)
        return self.lora_A.to(dtype), self.scale * self.lora_B.to(dtype)

    def _frozen_weight(self) -> Tensor:
        if self._unmerged is None:
            return linears.float_weight(self.base)
        base, weight = self._unmerged
        if linears.is_4bit(base):
            return linears.float_weight(base)
        return linears.oriented(base, weight)

    def _gains(self) -> Tensor:
        assert self.lora_magnitude_vector is not None
        return self.lora_magnitude_vector / self._row_norms()  # (out,)

    @torch.no_grad()  # DoRA treats the norms as constants.
    def _row_norms(self) -> Tensor:
        """Of W + B A, without forming it: |w + b A|² = |w|² + (2 w Aᵀ + b A Aᵀ) · b."""
        down, up = self._factors()
        weight = self._frozen_weight().to(down.dtype)
        with torch.autocast(down.device.type, enabled=False):
            cross = 2 * (weight @ down.T) + up @ (down @ down.T)  # (out, r)
        squares = torch.linalg.vector_norm(weight, dim=1).square() + (cross * up).sum(1)
        norms: Tensor = squares.clamp_min(torch.finfo(squares.dtype).tiny).sqrt()
        return norms

    # Moving, saving and loading all act on the unmerged layer. A state that held both the merged
    # weight and the factors would apply the update twice.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self._while_unmerged(super()._apply, fn, recurse)  # type: ignore[no-any-return]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._while_unmerged(super().state_dict, *args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self.unmerge()
        super()._load_from_state_dict(*args)

    def _while_unmerged(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        was_merged = self.merged
        self.unmerge()
        result = action(*args, **kwargs)
        if was_merged:
            self.merge()
        return result

    def extra_repr(self) -> str:
        return f"r={self.r}, scale={self.scale:g}, merged={self.merged}"


def _gradient_trap(like: Tensor) -> Tensor:
    """A zero that raises in the backward pass. Otherwise a merged layer would just not learn."""

    def refuse(gradient: Tensor) -> None:
        raise RuntimeError("A merged LoRALinear can't train. Call unmerge() first.")

    zero = like.new_zeros((), requires_grad=True)
    zero.register_hook(refuse)
    return zero

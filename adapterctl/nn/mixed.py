"""Many LoRA adapters on one base, with each row of a batch using its own."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from adapterctl.nn import linears

NO_ADAPTER = -1

Factors = tuple[Tensor, Tensor, float]
"""An adapter's A (rank, in), its B (out, rank), and its scale."""

# About how many numbers a processor reads in the time that one group's calls take.
_CALL_COST = 100_000


class MultiLoRALinear(nn.Module):
    """``y[i] = W x[i] + b + scale * B A x[i]``, with the factors of row i's adapter. For inference.

    An adapter's id is its place in ``adapters``. None stands for one that leaves this layer alone.
    """

    down: Tensor  # (sum of ranks + 1, in): each A in turn, then a row of zeros
    up: Tensor  # (sum of ranks + 1, out): each (scale * B)ᵀ likewise
    row_down: Tensor | None  # (rows, highest rank, in): a copy for each row, padded with zeros
    row_up: Tensor | None  # (rows, highest rank, out)

    def __init__(self, base: nn.Module, adapters: Sequence[Factors | None]) -> None:
        super().__init__()
        linears.freeze(base)
        self.base: Any = base
        self.out_features, self.in_features = linears.features(base)
        present = [factors for factors in adapters if factors]
        for a, b, _ in present:
            if (a.shape, b.shape) != ((len(a), self.in_features), (self.out_features, len(a))):
                raise ValueError(
                    f"A must be (r, {self.in_features}) and B ({self.out_features}, r), "
                    f"not {tuple(a.shape)} and {tuple(b.shape)}."
                )
        like = linears.adapter_options(base)
        for name, width, parts in (
            ("down", self.in_features, [a.to(**like) for a, _, _ in present]),
            ("up", self.out_features, [scale * b.to(**like).T for _, b, scale in present]),
        ):
            self.register_buffer(name, torch.cat([*parts, torch.zeros(1, width, **like)]).detach())
            self.register_buffer(f"row_{name}", None, persistent=False)
        ranks = [len(factors[0]) if factors else 0 for factors in adapters]
        ends = enumerate(accumulate(ranks))
        self._spans = {n: range(end - ranks[n], end) for n, end in ends} | {NO_ADAPTER: range(0)}
        self._ids: list[int] = []
        self._groups: dict[range, list[int]] = {}  # The rows that use each span of the factors.

    def select(self, adapter_ids: Sequence[int] | Tensor) -> None:
        """Set each row's adapter for the passes to come, as in decoding."""
        ids = adapter_ids.tolist() if isinstance(adapter_ids, Tensor) else list(adapter_ids)
        if ids == self._ids:
            return
        if unknown := set(ids) - self._spans.keys():
            raise ValueError(f"There is no adapter {min(unknown)} among {len(self._spans) - 1}.")
        spans = [self._spans[n] for n in ids]
        self._ids, self._groups, self.row_down, self.row_up = ids, {}, None, None
        for row, span in enumerate(spans):
            if span:
                self._groups.setdefault(span, []).append(row)
        # Gathering makes two calls in all, but reads padding, and a shared adapter once a row.
        rank = max(map(len, spans), default=0)
        surplus = len(ids) * rank - sum(map(len, self._groups))
        if surplus * (self.in_features + self.out_features) < _CALL_COST * len(self._groups):
            slots = torch.tensor([[*span, *[-1] * (rank - len(span))] for span in spans])
            self.row_down, self.row_up = self.down[slots], self.up[slots]

    def forward(self, x: Tensor, adapter_ids: Sequence[int] | Tensor | None = None) -> Tensor:
        """``x`` is (rows, ..., in). Without ``adapter_ids``, the last selection holds."""
        if adapter_ids is not None:
            self.select(adapter_ids)
        y: Tensor = self.base(x)
        rows = len(self._ids)
        flattened = adapter_ids is None and x.ndim == 2  # Some models fold tokens into the rows.
        if len(x) % rows if flattened and rows else len(x) != rows:
            raise ValueError(f"Got {len(x)} rows for {rows} adapter ids.")
        if not self._groups:
            return y
        x = x.reshape(rows, -1, self.in_features).to(self.down.dtype)
        if self.row_down is not None and self.row_up is not None:
            update = x @ self.row_down.mT @ self.row_up  # (rows, tokens, out)
        else:
            update = y.new_zeros(*x.shape[:2], self.out_features)
            for span, group in self._groups.items():
                down, up = self.down[span.start : span.stop], self.up[span.start : span.stop]
                update[group] = (x[group] @ down.T @ up).to(y.dtype)
        return y + update.view(y.shape).to(y.dtype)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        ids, self._ids = self._ids, []
        self.select(ids)  # The rows' copies are of the old factors.

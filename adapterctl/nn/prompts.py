"""Adapters that change no layer: learned inputs, and learned keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


class PromptTuning(nn.Module):
    """A frozen embedding that puts ``length`` learned vectors before each row's tokens.

    They start as the embeddings of ``init_ids``, or of random tokens.
    """

    def __init__(
        self, embedding: nn.Embedding, length: int, init_ids: Sequence[int] | Tensor | None = None
    ) -> None:
        super().__init__()
        self.embedding = embedding.requires_grad_(False)
        if init_ids is None:
            init_ids = torch.randint(embedding.num_embeddings, (length,))
        ids = torch.as_tensor(init_ids, device=embedding.weight.device)
        if ids.shape != (length,):
            raise ValueError(f"init_ids must hold {length} tokens, not {list(ids.shape)}.")
        self.prompt = nn.Parameter(embedding(ids).float())

    def forward(self, input_ids: Tensor) -> Tensor:
        """From (rows, tokens) to (rows, length + tokens, width)."""
        tokens = self.embedding(input_ids)
        return torch.cat([self.prompt.to(tokens.dtype).expand(len(tokens), -1, -1), tokens], dim=1)


class PrefixKV(nn.Module):
    """``length`` learned keys and values for each layer, which every token attends to.

    They stand where a cache of earlier tokens would: a rotary model does not rotate them, and its
    real tokens start at position ``length``.
    """

    def __init__(self, layers: int, kv_heads: int, head_dim: int, length: int) -> None:
        super().__init__()
        self.prefix = nn.Parameter(0.02 * torch.randn(length, layers, 2, kv_heads, head_dim))

    def forward(self, layer: int, rows: int = 1) -> tuple[Tensor, Tensor]:
        """That layer's keys and values, each (rows, kv_heads, length, head_dim)."""
        keys, values = self.prefix[:, layer].permute(1, 2, 0, 3)
        return keys.expand(rows, -1, -1, -1), values.expand(rows, -1, -1, -1)


def attention_with_prefix(
    query: Tensor,  # (rows, heads, queries, head_dim)
    key: Tensor,  # (rows, kv_heads, tokens, head_dim)
    value: Tensor,
    prefix_key: Tensor,  # (rows, kv_heads, length, head_dim); one row does for all
    prefix_value: Tensor,
    scale: float | None = None,
) -> Tensor:
    """Attention in which each query sees the whole prefix, and the real keys up to its own.

    The queries are the last of the tokens, so this also serves for decoding with a cache.
    """
    key, value = (
        torch.cat([prefix.to(real.dtype).expand(len(real), -1, -1, -1), real], dim=2)
        for prefix, real in ((prefix_key, key), (prefix_value, value))
    )
    # is_causal would line the first query up with the first key, and so hide most of the prefix.
    queries, keys = query.shape[2], key.shape[2]
    visible = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)

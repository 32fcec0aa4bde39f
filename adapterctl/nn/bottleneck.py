"""Bottleneck adapters: a small residual network after each attention and feed-forward sublayer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from adapterctl.nn import linears

SUBLAYERS = {
    "attention": ("self_attn", "attn", "attention", "self_attention"),
    "output": ("mlp", "feed_forward", "block_sparse_moe", "ffn"),
}
"""The names that transformers' blocks give them."""


class BottleneckAdapter(nn.Module):
    """``h + up(GELU(down(h)))``. ``up`` starts at zero, so this starts as the identity."""

    def __init__(self, d_model: int, bottleneck: int) -> None:
        super().__init__()
        self.down = nn.Linear(d_model, bottleneck)
        self.up = nn.Linear(bottleneck, d_model)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + _in_kind(self.up, gelu(_in_kind(self.down, hidden)))


def _in_kind(layer: nn.Linear, x: Tensor) -> Tensor:
    """The weights stay in float32 for the optimiser, whatever type the model runs in."""
    return linear(x, layer.weight.to(x.dtype), layer.bias.to(x.dtype))


class AdaptedSublayer(nn.Module):
    """A frozen sublayer, then an adapter on its output, or on the first of its outputs."""

    def __init__(self, sublayer: nn.Module, adapter: BottleneckAdapter) -> None:
        super().__init__()
        linears.forbid_repacking(sublayer)
        self.sublayer = sublayer.requires_grad_(False)
        self.adapter = adapter
        self.enabled = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.sublayer(*args, **kwargs)
        if not self.enabled:
            return output
        if isinstance(output, tuple):
            return (self.adapter(output[0]), *output[1:])
        return self.adapter(output)


def decoder_blocks(model: Any) -> Mapping[str, nn.Module]:
    """The blocks of a transformers language model, by name."""
    depth = model.config.get_text_config().num_hidden_layers
    inside = set(model.get_decoder().modules())
    for path, stack in model.named_modules():
        if isinstance(stack, nn.ModuleList) and len(stack) == depth and stack in inside:
            return {f"{path}.{number}": block for number, block in enumerate(stack)}
    raise ValueError(f"{type(model).__name__} has no stack of {depth} blocks.")


def apply_bottlenecks(model: Any, bottleneck: int) -> dict[tuple[str, str], BottleneckAdapter]:
    """Freeze a transformers language model, and put two adapters in each of its blocks.

    Returns them by the block's name and their key in `SUBLAYERS`.
    """
    places = {}
    for path, block in decoder_blocks(model).items():
        for kind, names in SUBLAYERS.items():
            if not (name := next((name for name in names if hasattr(block, name)), None)):
                raise ValueError(f"{path} has no {' or '.join(names)} to put a bottleneck after.")
            places[path, kind] = f"{path}.{name}"
    model.requires_grad_(False)
    width, adapters = model.config.get_text_config().hidden_size, {}
    for key, path in places.items():
        adapters[key] = BottleneckAdapter(width, bottleneck).to(model.device)
        model.set_submodule(path, AdaptedSublayer(model.get_submodule(path), adapters[key]))
    return adapters

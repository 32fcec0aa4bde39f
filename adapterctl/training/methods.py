"""Put each method's layers on a base, and say how they are saved."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from adapterctl import nn
from adapterctl.documents import Json
from adapterctl.errors import InputError
from adapterctl.nn import saving
from adapterctl.runtime import bottlenecks
from adapterctl.training.settings import Settings


@dataclass(frozen=True, slots=True)
class Tuning:
    parameters: list[torch.nn.Parameter]
    files: Callable[[], dict[str, bytes]]
    runner: Callable[..., Any] | None = None  # For a method that is not inside the model.


def tune(model: Any, settings: Settings, base: str, revision: str | None, text: Tensor) -> Tuning:
    """``text`` has the tokens that a learned prompt or prefix starts from."""
    fields = {"task_type": "CAUSAL_LM", "base_model_name_or_path": base, "revision": revision}
    try:
        if settings.method == "prompt":
            return _prompt(model, text, fields)
        if settings.method == "prefix":
            return _prefix(model, text, fields)
        if settings.bottleneck_size:
            added = nn.apply_bottlenecks(model, settings.bottleneck_size)
            pinned = f"{base}@{revision}" if revision else base
            return Tuning(_trainable(model), lambda: bottlenecks.files(model, added, pinned))
        return _low_rank(model, settings, fields)
    except ValueError as error:
        raise InputError(f"Can't train {settings.method} on {base}.", [str(error)]) from error


def _trainable(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _low_rank(model: Any, settings: Settings, fields: Json) -> Tuning:
    assert settings.rank is not None
    assert settings.alpha is not None
    assert settings.targets is not None
    nn.apply_lora(
        model,
        settings.rank,
        settings.alpha,
        settings.targets,
        settings.dropout,
        rslora=settings.rslora,
        dora=settings.method == "dora",
    )
    return Tuning(_trainable(model), lambda: saving.lora_files(model, auto_mapping=None, **fields))


def _prompt(model: Any, text: Tensor, fields: Json) -> Tuning:
    layer = nn.PromptTuning(model.get_input_embeddings(), len(text), text)

    def run(input_ids: Tensor, **_: Any) -> Any:  # Padding is on the right, so it needs no mask.
        return model(inputs_embeds=layer(input_ids), use_cache=False)

    config = {"peft_type": "PROMPT_TUNING", "token_dim": layer.prompt.shape[1]} | fields
    return Tuning([layer.prompt], lambda: _virtual_files(config, layer.prompt), run)


class _FixedCache(transformers.DynamicCache):
    """Holds the prefix and never grows, so that a checkpointed block can be run a second time."""

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        held: Any = self.layers[layer]
        return torch.cat([held.keys, keys], dim=2), torch.cat([held.values, values], dim=2)


def _prefix(model: Any, text: Tensor, fields: Json) -> Tuning:
    """It goes in as a cache, so the model's own positions, windows and attention all apply."""
    with torch.no_grad():  # A random start would wreck the base; that of real text does not.
        model(text[None].to(model.device), cache=(cache := transformers.DynamicCache()))
    seen: list[Any] = list(cache.layers)
    depth = model.config.get_text_config().num_hidden_layers
    if len(seen) != depth or len({t.shape for kv in seen for t in (kv.keys, kv.values)}) != 1:
        raise ValueError("A prefix needs keys and values of one shape in every block.")
    _, heads, length, head_dim = seen[0].keys.shape
    layer = nn.PrefixKV(depth, heads, head_dim, length).to(model.device)
    start = torch.stack([torch.cat([kv.keys, kv.values]) for kv in seen])
    layer.prefix.data.copy_(start.permute(3, 0, 1, 2, 4))  # From (layers, 2, heads, length, dim).

    def run(input_ids: Tensor, **_: Any) -> Any:
        pairs = [tuple(t.to(model.dtype) for t in layer(n, len(input_ids))) for n in range(depth)]
        mask = input_ids.new_ones(len(input_ids), length + input_ids.shape[1])
        return model(input_ids, attention_mask=mask, cache=_FixedCache(pairs))

    config = {"peft_type": "PREFIX_TUNING", "token_dim": heads * head_dim} | fields
    config |= {"num_layers": depth, "num_attention_heads": heads}
    return Tuning([layer.prefix], lambda: _virtual_files(config, layer.prefix), run)


def _virtual_files(config: Json, learned: Tensor) -> dict[str, bytes]:
    config = config | {"num_virtual_tokens": len(learned), "inference_mode": True}
    return saving.adapter_files(config, {"prompt_embeddings": learned.flatten(1)})

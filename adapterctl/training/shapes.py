"""A language model's dimensions, from its config alone."""

import math
import os
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any, TypeGuard

from adapterctl import cache, hub
from adapterctl.checkpoints import configs, files
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.documents import Json
from adapterctl.errors import InputError
from adapterctl.paths import expanded
from adapterctl.version import __version__

PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""Families that are worked out without importing transformers. A test holds each to its answer."""

_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "vocab_size"),
)
_LARGEST_SIZE = 100_000_000


@dataclass(frozen=True, slots=True)
class Shape:
    parameters: int
    multiplied: int  # The weights that each token is multiplied by: a few experts', in a mixture.
    linears: dict[str, list[int]]  # The outputs and inputs of each linear layer.
    head: str | None
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int

    @property
    def kv_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    @property
    def quantisable(self) -> int:
        """bitsandbytes leaves the head, the embeddings and fused experts as they are."""
        return sum(math.prod(size) for name, size in self.linears.items() if name != self.head)


def read_config(base: Location) -> Json:
    """From a config's file, a model's folder or the Hub. No weight is read or downloaded."""
    label = os.fspath(base)
    path = expanded(label)
    if not path.exists() and isinstance(base, str) and (repository := hub.parse(label)):
        path, _ = hub.download(repository, lambda names, fetch: [files.CONFIG])
    path = path / files.CONFIG if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"There is no {files.CONFIG} at {label}.")
    return configs.read_config(path)


def shape_of(config: Json, label: str) -> Shape:
    sizes = {name: config[name] for name in _SIZES if config.get(name) is not None}
    if wrong := [name for name, n in sizes.items() if not _is_size(n)]:
        raise InputError(f"The {wrong[0]} of {label} is not from 1 to {_LARGEST_SIZE:,}.")
    if plain := len(sizes) == len(_SIZES) and _written_out(config):
        return plain
    key = [__version__, version("transformers"), config]
    if (known := cache.get("shapes", key)) is None:
        cache.put("shapes", key, known := asdict(built(config, label)))
    return Shape(**known)


def _is_size(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 < value <= _LARGEST_SIZE


def _written_out(config: Json) -> Shape | None:
    """None where it would rest on a family's defaults, which only transformers knows."""
    family, (layers, width, inner, heads, vocabulary) = (
        config.get("model_type"),
        map(config.__getitem__, _SIZES),
    )
    kv_heads = config.get("num_key_value_heads", heads if family == "llama" else None)
    head_dim = config.get("head_dim") or (None if family == "qwen3" else width // heads)
    if family not in PLAIN_FAMILIES or not (_is_size(kv_heads) and _is_size(head_dim)):
        return None
    q, kv = heads * head_dim, kv_heads * head_dim
    block = {"self_attn.q_proj": [q, width], "self_attn.k_proj": [kv, width]}
    block |= {"self_attn.v_proj": [kv, width], "self_attn.o_proj": [width, q]}
    block |= {"mlp.gate_proj": [inner, width], "mlp.up_proj": [inner, width]}
    block |= {"mlp.down_proj": [width, inner]}
    vectors = 2 * width + 2 * head_dim * (family == "qwen3")  # Norms, then biases.
    vectors += (q + 2 * kv) * (family == "qwen2")
    vectors += (q + 2 * kv + width) * (family in ("llama", "qwen3") and _on(config, "attention"))
    vectors += (2 * inner + width) * (family == "llama" and _on(config, "mlp"))
    linears = {f"model.layers.{n}.{k}": size for n in range(layers) for k, size in block.items()}
    linears["lm_head"] = [vocabulary, width]
    multiplied = sum(map(math.prod, linears.values()))
    embedding = 0 if config.get("tie_word_embeddings") else vocabulary * width
    total = multiplied + embedding + layers * vectors + width
    sizes = (layers, width, heads, kv_heads, head_dim, vocabulary)
    return Shape(total, multiplied, linears, "lm_head", *sizes)


def _on(config: Json, part: str) -> bool:
    return bool(config.get(f"{part}_bias"))


def built(settings: Json, label: str) -> Shape:
    """From the model that transformers builds, with no weights."""
    import torch
    import transformers

    from adapterctl.checkpoints.architectures import quietly
    from adapterctl.nn import linears, models

    try:
        with quietly(), torch.device("meta"):
            config = transformers.AutoConfig.for_model(**settings)
            model: Any = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=False
            )
        text = model.config.get_text_config()
        width, heads = text.hidden_size, text.num_attention_heads
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        if getattr(text, "new_decoder_architecture", False) is False:  # Falcon, GPT-BigCode
            kv_heads = 1 if getattr(text, "multi_query", False) else kv_heads
        head_dim = getattr(text, "head_dim", None) or width // heads
    except Exception as error:  # A wrong config fails anywhere in a model's constructor.
        raise InputError(
            f"transformers can't build a causal language model from the config of {label}.",
            [str(error).partition("\n")[0].partition(". Should contain")[0][:200]],
        ) from error
    found = {n: list(linears.features(m)) for n, m in models.linear_layers(model).items()}
    experts = (p for n, p in model.named_parameters() if p.ndim == 3 and "experts" in n)
    active = sum(p[0].numel() for p in experts) * (getattr(text, "num_experts_per_tok", 0) or 0)
    sizes = (text.num_hidden_layers, width, heads, kv_heads, head_dim, text.vocab_size)
    multiplied = sum(map(math.prod, found.values())) + active
    total = models.count_parameters(model).total
    return Shape(total, multiplied, found, models.head_of(model), *sizes)

"""Make a decoder's graph with onnxruntime-genai's model builder, for the families that it has."""

import copy
import json
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from adapterctl.documents import Json, unpacked
from adapterctl.exporters.onnx.editing import replace_node
from adapterctl.exporters.onnx.genai import CONFIG
from adapterctl.exporters.onnx.quantising import logging_left_alone

EXPORTER = "onnxruntime-genai"

_PLAIN = ("default", "linear", "yarn")
FAMILIES = {
    "Ernie4_5ForCausalLM": ("ErnieModel", _PLAIN),
    "GemmaForCausalLM": ("GemmaModel", _PLAIN),
    "Gemma2ForCausalLM": ("Gemma2Model", _PLAIN),
    "Gemma3ForCausalLM": ("Gemma3Model", (None,)),  # Its rotations are set for each kind of layer.
    "GraniteForCausalLM": ("GraniteModel", _PLAIN),
    "HunYuanDenseV1ForCausalLM": ("HunyuanDenseV1Model", ("default", "dynamic")),
    "LlamaForCausalLM": ("LlamaModel", ("default", "llama3")),
    "MistralForCausalLM": ("MistralModel", _PLAIN),
    "NemotronForCausalLM": ("NemotronModel", ("default",)),
    "OlmoForCausalLM": ("OLMoModel", _PLAIN),
    "PhiForCausalLM": ("PhiModel", _PLAIN),
    "Phi3ForCausalLM": ("Phi3MiniModel", ("default", "longrope")),
    "Qwen2ForCausalLM": ("QwenModel", _PLAIN),
    "Qwen3ForCausalLM": ("Qwen3Model", _PLAIN),
    "SmolLM3ForCausalLM": ("SmolLM3Model", ("default",)),
}
"""The builder's class for each, and the kinds of RoPE that it follows. It ignores some others."""

_OPTIONS = {"shared_embeddings": False, "windowed_kv_cache": False, "hf_token": False}
_HEAD_MULTIPLE = 16  # GroupQueryAttention rotates no other size of head.
_OPSET = 23  # The first with RMSNormalization.


def takes(model: Any) -> bool:
    if (family := FAMILIES.get(type(model).__name__)) is None:
        return False
    config = model.config
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters
    sizes = (head, int(head * rope.get("partial_rotary_factor", 1)))
    fits = not any(size % _HEAD_MULTIPLE for size in sizes)
    return fits and rope.get("rope_type") in family[1] and not getattr(config, "clip_qkv", None)


def build(model: Any, dtype: str) -> tuple[ir.Model, Json]:
    """The graph, and its genai_config.json."""
    with logging_left_alone():
        from onnxruntime_genai.models import builders

    config, name = copy.deepcopy(model.config), FAMILIES[type(model).__name__][0]
    if config.rope_parameters.get("rope_type") == "longrope":
        name = "Phi3MiniLongRoPEModel"

    class Builder(getattr(builders, name)):  # type: ignore[misc]
        def load_weights(self, path: str) -> Any:
            return model

        def is_gqa_supported(self) -> bool:
            return True  # In float16 too: its other graph for processors has no shared cache.

        def make_attention(self, layer: int, *args: Any, **kwargs: Any) -> None:
            if rotates := getattr(config, "no_rope_layers", None):  # SmolLM3's class fails without.
                self.attention_attrs["rope"] = bool(rotates[layer])
            super().make_attention(layer, *args, **kwargs)

        def resolve_special_token_ids(self, *_: Any) -> tuple[None, None, None]:
            return None, None, None  # An adapter may bring its own, so each export fills them in.

    kind = ir.DataType.FLOAT16 if dtype == "F16" else ir.DataType.FLOAT
    with unpacked({}) as folder:
        config._name_or_path = str(folder)
        _spell_out(config)
        builder = Builder(config, kind, kind, "cpu", str(folder), dict(_OPTIONS))
        if config.model_type.startswith("gemma"):
            builder.embed_attrs["scale"] = config.hidden_size**0.5  # It rounds to two decimals.
        if config.model_type == "olmo":
            builder.layernorm_attrs |= {"simple": False, "epsilon": 1e-5}  # It would use RMSNorm.
        builder.make_model("")
        builder.make_genai_config(config, {}, str(folder))
        genai = json.loads((folder / CONFIG).read_bytes())
    if config.model_type == "gemma3_text":
        genai["model"]["type"] = config.model_type
    _standardise(builder.model, builder.head_size)
    return builder.model, genai


def _spell_out(config: Any) -> None:
    """Say in the builder's terms what it would otherwise miss."""
    if getattr(config, "sliding_window", None) and not getattr(config, "layer_types", None):
        config.layer_types = ["sliding_attention"] * config.num_hidden_layers
    if config.rope_parameters.get("rope_type") == "yarn":
        config.rope_parameters = {"beta_fast": 32, "beta_slow": 1} | config.rope_parameters
    if config.model_type == "gemma3_text":
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]


def _standardise(model: ir.Model, head_size: int) -> None:
    """The builder puts one operator of ONNX Runtime's in ONNX's domain, which fails the checker."""
    model.graph.sort()
    model.graph.opset_imports[""] = _OPSET
    for node in model.graph:
        if node.op_type == "SimplifiedLayerNormalization":
            replace_node(node, ir.node("RMSNormalization", node.inputs, node.attributes))
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape and len(value.shape) == 4:  # So that a caller can make an empty cache.
            value.shape = ir.Shape([*value.shape[:3], head_size])
    passes.RemoveUnusedNodesPass()(model)

"""Make a decoder's graph with onnxruntime-genai's model builder, for the families that it has."""

import copy
import json
from collections import defaultdict
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from adapterctl.documents import Json, unpacked
from adapterctl.exporters.onnx.editing import replace_node
from adapterctl.exporters.onnx.genai import CONFIG
from adapterctl.exporters.onnx.quantising import logging_left_alone

EXPORTER = "onnxruntime-genai"

FAMILIES = {
    "Ernie4_5ForCausalLM": "ErnieModel",
    "GemmaForCausalLM": "GemmaModel",
    "Gemma2ForCausalLM": "Gemma2Model",
    "Gemma3ForCausalLM": "Gemma3Model",
    "GraniteForCausalLM": "GraniteModel",
    "HunYuanDenseV1ForCausalLM": "HunyuanDenseV1Model",
    "LlamaForCausalLM": "LlamaModel",
    "MistralForCausalLM": "MistralModel",
    "NemotronForCausalLM": "NemotronModel",
    "OlmoForCausalLM": "OLMoModel",
    "PhiForCausalLM": "PhiModel",
    "Phi3ForCausalLM": "Phi3MiniModel",
    "Qwen2ForCausalLM": "QwenModel",
    "Qwen3ForCausalLM": "Qwen3Model",
    "SmolLM3ForCausalLM": "SmolLM3Model",
}
"""The builder's class for each. A test holds every one to transformers' logits."""

_OPTIONS = {"shared_embeddings": False, "windowed_kv_cache": False, "hf_token": False}
_HEAD_MULTIPLE = 16  # GroupQueryAttention rotates no other size of head.
_OPSET = 23  # The first with RMSNormalization.


def takes(model: Any) -> bool:
    if type(model).__name__ not in FAMILIES:
        return False
    config, rope = model.config, model.config.rope_parameters
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes = (head, int(head * rope.get("partial_rotary_factor", 1)))
    return not (
        any(size % _HEAD_MULTIPLE for size in sizes)
        or (_is_longrope(config) and config.model_type != "phi3")
        or getattr(config, "clip_qkv", None)
        or getattr(config, "qk_layernorm", False)
        or getattr(config, "use_bidirectional_attention", False)
    )


def _is_longrope(config: Any) -> bool:
    """Whether long texts get other rotations, which only Phi-3's builder can switch to."""
    return bool(config.rope_parameters.get("rope_type") == "longrope")


def build(model: Any, dtype: str) -> tuple[ir.Model, Json]:
    """The graph, and its genai_config.json."""
    kind, config = ir.DataType.FLOAT16 if dtype == "F16" else ir.DataType.FLOAT, _config(model)
    with unpacked({}) as folder:
        config._name_or_path = str(folder)
        builder = _builder(model)(config, kind, kind, "cpu", str(folder), dict(_OPTIONS))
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
    _refuse_left_padding(builder.model.graph)
    return builder.model, genai


def _config(model: Any) -> Any:
    """The model's, saying in the builder's terms what the builder would otherwise miss."""
    config = copy.deepcopy(model.config)
    # The builder would obey another family's setting, such as a window, that transformers ignores.
    for name in vars(config).keys() - vars(type(config)()).keys() - {"head_dim"}:
        delattr(config, name)
    if getattr(config, "sliding_window", None) and not getattr(config, "layer_types", None):
        config.layer_types = ["sliding_attention"] * config.num_hidden_layers
    for name in ("layer_norm_eps", "norm_eps"):  # Phi's and Nemotron's.
        if hasattr(config, name):
            config.rms_norm_eps = getattr(config, name)
    if config.model_type == "gemma3_text":
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
    return config


def _builder(model: Any) -> Any:
    with logging_left_alone():
        from onnxruntime_genai.models import builders

    config = model.config
    name = "Phi3MiniLongRoPEModel" if _is_longrope(config) else FAMILIES[type(model).__name__]
    layer_kinds = iter(("full_attention", "sliding_attention"))  # As Gemma 3's class asks.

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

        # The builder ignores some kinds of RoPE scaling, and its YaRN and LongRoPE are not
        # transformers'. So the model itself makes each table of rotations.

        def make_rope_init(self, config: Any) -> None:
            self.rope_attrs["multi_cache"] = defaultdict(int)  # Read for LongRoPE, and not used.

        def make_rotary_embedding_caches_from_scratch(self) -> Any:
            positions = torch.arange(self.rope_attrs["cache_length"])[None]
            kind = [next(layer_kinds)] if config.model_type == "gemma3_text" else []
            return model.model.rotary_emb(torch.zeros(()), positions, *kind)

    return Builder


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


def _refuse_left_padding(graph: ir.Graph) -> None:
    """Its attention only counts the mask's ones, so padding on the left would go unseen.

    The mask reaches that count through a look-up, which is out of range if a row starts with 0.
    """
    mask = next(value for value in graph.inputs if value.name == "attention_mask")
    count = next(node for node in mask.consumers() if node.op_type == "ReduceSum")
    tape = ir.tape.Tape()
    zero, one, axes = (tape.op("Constant", [], {"value": ir.tensor(v)}) for v in (0, 1, [0]))
    least = tape.op("ReduceMin", [tape.op("Gather", [mask, zero], {"axis": 1})], {"keepdims": 0})
    operands = [tape.op("Unsqueeze", [mask, axes]), tape.op("Sub", [one, least])]
    count.replace_input_with(0, tape.op("Gather", operands, name="pad_on_the_right_not_the_left"))
    graph.insert_before(count, tape.nodes)

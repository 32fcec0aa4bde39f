"""The builder's classes, mended where their graphs would not compute what transformers does.

Some also work a constant out from a weight, which would then stay in the cached graph. Here the
graph is given the weight, and ONNX Runtime works the constant out on loading.
"""

# mypy: disable-error-code="misc"
# The builder has no types.

from typing import Any

import onnx_ir as ir
import torch

from adapterctl.exporters.onnx.weights.quantising import logging_left_alone

with logging_left_alone():
    from onnxruntime_genai.models import builders
    from onnxruntime_genai.models.builders import qwen

_FLOAT = ir.DataType.FLOAT


def named(name: str) -> Any:
    return globals().get(name) or getattr(builders, name)


def _node(builder: Any, name: str, kind: str, inputs: list[str], **settings: Any) -> str:
    """Add one, once, and give its output's name."""
    builder.make_node(kind, inputs, [output := f"{name}/{kind}/output_0"], name=output, **settings)
    return output


def _constant(dtype: ir.DataType, value: object) -> str:
    return f"/model/constants/{dtype.name}/{value}"  # The builder makes what is so named.


class Olmo(builders.OLMoModel):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.layernorm_attrs |= {"simple": False, "epsilon": 1e-5}  # It would use RMSNorm.


class SmolLM3(builders.SmolLM3Model):
    def make_attention(self, layer: int, attention: Any, *args: Any, **kwargs: Any) -> None:
        self.attention_attrs["rope"] = bool(attention.use_rope)  # It fails without.
        super().make_attention(layer, attention, *args, **kwargs)


class Granite4(builders.GraniteMoEHybridModel):
    def __init__(self, config: Any, *args: Any) -> None:
        super().__init__(config, *args)
        if config.position_embedding_type != "rope":
            self.attention_attrs |= {"rope": False, "use_rope_in_attn": False}


class Ministral3(builders.MistralModel):
    """Its queries grow with their position, past the length that it was first trained at."""

    def __init__(self, config: Any, *args: Any) -> None:
        super().__init__(config, *args)
        self.growth = config.rope_parameters["llama_4_scaling_beta"]
        self.period = config.rope_parameters["original_max_position_embeddings"]

    def is_fused_rope_supported(self) -> bool:
        return False  # So that the graph has positions.

    def is_packed_matmul_supported(self) -> bool:
        return False

    def make_attention_qk_rope(self, layer: int, **kwargs: Any) -> Any:
        tables = super().make_attention_qk_rope(layer, **kwargs)
        scale, whole = "position_ids", ir.DataType.INT64
        steps: list[tuple[str, list[str], dict[str, Any]]] = [
            ("Div", [_constant(whole, self.period)], {}),
            ("Add", [_constant(whole, 1)], {}),
            ("Cast", [], {"to": _FLOAT}),
            ("Log", [], {}),
            ("Mul", [_constant(_FLOAT, self.growth)], {}),
            ("Add", [_constant(_FLOAT, 1.0)], {}),
            ("Cast", [], {"to": self.io_dtype}),
            ("Unsqueeze", [_constant(whole, [2])], {}),
        ]
        for index, (kind, operands, settings) in enumerate(steps):
            scale = _node(self, f"/model/query_scale/{index}", kind, [scale, *operands], **settings)
        name, paths = f"/model/layers.{layer}/attn/query_scale", self.attention_attrs
        paths["q_path"] = _node(self, name, "Mul", [paths["q_path"], scale])
        return tables


class Gemma4(builders.Gemma4Model):
    def make_proportional_rope_caches(self) -> Any:
        return self.make_rotary_embedding_caches_from_scratch()

    def make_layer(self, index: int, layer: Any) -> None:
        builders.Gemma3Model.make_layer(self, index, layer)
        for operand in ("skip_input", "root_input"):
            value = self.values[self.layernorm_attrs[operand]]
            name = f"model.layers.{index}.layer_scalar.{operand}"
            self.make_initializer(layer.layer_scalar, name, to=value.dtype)
            self.make_mul(f"/{name}", [value.name, name], value.dtype, value.shape)
            self.layernorm_attrs[operand] = f"/{name}/output_0"


class Qwen35(qwen.Qwen35TextModel):
    def is_fused_rope_supported(self) -> bool:
        return True  # A token of text is at one position on all three axes.

    def make_linear_attention_normalize_and_gate(self, index: int, layer: Any, *args: Any) -> Any:
        self.log_decay = layer.A_log
        return super().make_linear_attention_normalize_and_gate(index, layer, *args)

    def make_initializer(self, tensor: Any, name: str, **kwargs: Any) -> None:
        if not name.endswith(".neg_exp_A"):
            super().make_initializer(tensor, name, **kwargs)
            return
        super().make_initializer(self.log_decay, own := f"{name}.log", **kwargs)
        self.make_node("Neg", [_node(self, name, "Exp", [own])], [name], name=f"{name}/Neg")

    def make_lp_normalization(self, name: str, root: str, dtype: Any, shape: Any, **_: Any) -> None:
        """With the epsilon that transformers adds to the sum of squares."""
        size = shape[-1]
        self.make_initializer(torch.full((size,), size**-0.5), scale := f"{name}.scale", to=dtype)
        outputs = [f"{name}/output_0"]
        self.make_node("RMSNormalization", [root, scale], outputs, name=name, epsilon=1e-6 / size)


class Qwen35Moe(Qwen35, qwen.Qwen35MoETextModel):
    pass


class GptOss(builders.GPTOSSModel):
    def __init__(self, config: Any, *args: Any) -> None:
        super().__init__(config, *args)
        del self.is_local  # It would take every other layer, whatever the config says.
        self.moe_attrs["activation_alpha"] = config.swiglu_alpha


class Mixtral(builders.Model):
    """The builder lacks it, but has each part: Qwen3.5's router and gpt-oss's call of experts."""

    get_moe_module = qwen.Qwen35MoETextModel.get_moe_module
    make_moe_preprocessing = qwen.Qwen35MoETextModel.make_moe_preprocessing
    make_moe_router = qwen.Qwen35MoETextModel.make_moe_router
    make_moe_subgraph = builders.GPTOSSModel.make_moe_subgraph

    def __init__(self, config: Any, *args: Any) -> None:
        super().__init__(config, *args)
        self.moe_intermediate_size = self.intermediate_size
        self.moe_attrs |= {"activation_type": "swiglu", "swiglu_fusion": 1}
        self.moe_attrs["normalize_routing_weights"] = True
        self.normalises = getattr(config, "norm_topk_prob", True)

    def make_moe_op(self, name: str, **kwargs: Any) -> None:
        """Quantised, it makes the chosen experts' shares add up to 1 whatever it is told."""
        if self.normalises:
            super().make_moe_op(name, **kwargs)
            return
        super().make_moe_op(f"{name}/normalised", **kwargs)
        logits = kwargs["router_probs"].replace("Reshape", "MatMul")  # With the batch's shape.
        count, last = (_constant(ir.DataType.INT64, [n]) for n in (self.moe_attrs["top_k"], -1))
        chosen = [f"{name}/shares", f"{name}/experts"]
        shares = _node(self, name, "Softmax", [logits])
        self.make_node("TopK", [shares, count], chosen, name=f"{name}/TopK")
        operands = [
            f"{name}/normalised/output_0",
            _node(self, name, "ReduceSum", [chosen[0], last]),
        ]
        self.make_node("Mul", operands, [f"{name}/output_0"], name=f"{name}/Mul")


class Qwen2Moe(Mixtral):
    make_moe_subgraph = qwen.Qwen35MoETextModel.make_moe_subgraph
    make_shared_expert = qwen.Qwen35MoETextModel.make_shared_expert

    def __init__(self, config: Any, *args: Any) -> None:
        super().__init__(config, *args)
        self.shared_expert_intermediate_size = config.shared_expert_intermediate_size


class Qwen3Moe(Mixtral, builders.Qwen3Model):
    pass

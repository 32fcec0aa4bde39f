"""Tiny mixtures of experts, hybrids, and models with other senses, that the builder can take."""

import torch

from tests.support.files import edit_tensors
from tests.support.graphs import BUILT
from tests.support.zoo import FAMILIES, Tiny

_TEXT = FAMILIES["qwen2"].settings | BUILT
_ROUTED = {"num_experts_per_tok": 2, "num_experts": 3, "moe_intermediate_size": 32}
_LOCAL = {"num_experts_per_tok": 2, "num_local_experts": 3, "intermediate_size": 32}
_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 64, "patch_size": 2}
_QWEN3_VISION = _QWEN_VISION | {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
_AXES = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}
_MROPE = {"rope_parameters": _AXES}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"rope_parameters": _AXES | {"partial_rotary_factor": 0.5}}
_SHARED = _ROUTED | {"shared_expert_intermediate_size": 48}
_CONV = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
_GEMMA4 = _WINDOWED | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
_K_IS_V = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GROWING = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0}
_GROWING |= {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
_GRANITE = {"num_local_experts": 0, "shared_intermediate_size": 48, "residual_multiplier": 0.5}
_GRANITE |= {"layer_types": ["attention"] * 2, "mamba_n_heads": 4}


def _joined(name, text, vision, **rest):
    settings = {"text_config": _TEXT | text, "vision_config": vision}
    return f"{name}ForConditionalGeneration", settings | rest


MODELS = {
    "gemma3": _joined("Gemma3", _WINDOWED, _VISION, mm_tokens_per_image=4),
    "gemma4": _joined(
        "Gemma4",
        _K_IS_V | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    ),
    "gemma4_unified": _joined(
        "Gemma4Unified",
        _GEMMA4,
        {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
    ),
    "lfm2_vl": _joined("Lfm2Vl", _CONV, _VISION, projector_hidden_size=16),
    "llava": _joined("Llava", {"model_type": "llama"}, _VISION),
    "mistral3": _joined(
        "Mistral3", {"model_type": "ministral3", "rope_parameters": _GROWING}, _VISION
    ),
    "qwen2_vl": _joined("Qwen2VL", _MROPE, _QWEN_VISION | {"embed_dim": 16}),
    "qwen2_5_vl": _joined("Qwen2_5_VL", _MROPE, _QWEN_VISION),
    "qwen3_vl": _joined("Qwen3VL", _MROPE, _QWEN3_VISION),
    "qwen3_vl_moe": _joined("Qwen3VLMoe", _MROPE | _ROUTED, _QWEN3_VISION),
    "qwen3_5": _joined("Qwen3_5", _DELTA, _QWEN3_VISION),
    "qwen3_5_moe": _joined("Qwen3_5Moe", _DELTA | _SHARED, _QWEN3_VISION),
    "gpt_oss": (
        "GptOssForCausalLM",
        _TEXT
        | _LOCAL
        | {"sliding_window": 6, "layer_types": ["full_attention", "sliding_attention"]}
        | {"swiglu_limit": 0.5},
    ),
    "granite4": ("GraniteMoeHybridForCausalLM", _TEXT | _GRANITE),
    "granite4_with_rope": (
        "GraniteMoeHybridForCausalLM",
        _TEXT | _GRANITE | {"position_embedding_type": "rope"},
    ),
    "lfm2": ("Lfm2ForCausalLM", _TEXT | _CONV),
    "lfm2_moe": ("Lfm2MoeForCausalLM", _TEXT | _CONV | _ROUTED | {"num_dense_layers": 1}),
    "mixtral": ("MixtralForCausalLM", _TEXT | _LOCAL | {"sliding_window": 6}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", _TEXT | _SHARED),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _TEXT | _ROUTED | {"norm_topk_prob": True}),
}


def make(name, folder, **changes):
    """``changes`` are to its language model's settings."""
    model_class, settings = MODELS[name]
    if "text_config" in settings:
        settings = settings | {"text_config": settings["text_config"] | changes}
        base = Tiny("qwen3_vl_moe", folder, model_class=model_class, **settings)
    else:
        base = Tiny("qwen2", folder, model_class=model_class, **settings | changes)

    def shake_buffers(tensors):
        for key in (key for key in tensors if key.endswith(("layer_scalar", "expert_bias"))):
            tensors[key] += 0.2 * torch.randn(tensors[key].shape)

    edit_tensors(folder / "model.safetensors", shake_buffers)
    return base


def train(base, folder, experts=True, **options):
    """A LoRA on each linear layer of the language model, and on its experts."""
    model = base.load(attn_implementation="eager")
    prefix = "model.language_model." if hasattr(model.model, "language_model") else "model."
    modules = {name: m for name, m in model.named_modules() if name.startswith(prefix)}
    linear = [name for name, module in modules.items() if type(module) is torch.nn.Linear]
    fused = [
        f"{name}.{leaf}"
        for name in modules
        for leaf in ("gate_up_proj", "down_proj")
        if experts and name.endswith(".experts")
    ]
    targets = {"target_modules": linear, "target_parameters": fused or None}
    return base.train(folder, model=model, **targets | options)

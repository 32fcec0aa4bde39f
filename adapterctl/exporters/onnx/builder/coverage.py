"""Which models onnxruntime-genai's builder makes a right graph of. It imports nothing heavy."""

from dataclasses import dataclass

from adapterctl.documents import Json
from adapterctl.errors import some


@dataclass(frozen=True, slots=True)
class Family:
    builder: str  # A class in `mending`, or else one of the builder's own.
    runs_as: str  # The type in genai_config.json.
    experts: bool = False
    state: str | None = None  # Its kind of layer that has no KV cache.


FAMILIES = {
    "ernie4_5": Family("ErnieModel", "ernie4_5"),
    "gemma": Family("GemmaModel", "gemma"),
    "gemma2": Family("Gemma2Model", "gemma2"),
    "gemma3_text": Family("Gemma3Model", "gemma3_text"),
    "gemma4_text": Family("Gemma4", "gemma4_text"),
    "gemma4_unified_text": Family("Gemma4", "gemma4_text"),
    "gpt_oss": Family("GptOss", "gptoss", experts=True),
    "granite": Family("GraniteModel", "granite"),
    "granitemoehybrid": Family("Granite4", "granitemoehybrid"),
    "hunyuan_v1_dense": Family("HunyuanDenseV1Model", "hunyuandensev1"),
    "lfm2": Family("LFM2Model", "lfm2", state="conv"),
    "lfm2_moe": Family("LFM2MoEModel", "lfm2_moe", experts=True, state="conv"),
    "llama": Family("LlamaModel", "llama"),
    "ministral3": Family("Ministral3", "mistral3_text"),
    "mistral": Family("MistralModel", "mistral"),
    "mixtral": Family("Mixtral", "mistral", experts=True),
    "nemotron": Family("NemotronModel", "nemotron"),
    "olmo": Family("Olmo", "olmo"),
    "phi": Family("PhiModel", "phi"),
    "phi3": Family("Phi3MiniModel", "phi3"),
    "qwen2": Family("QwenModel", "qwen2"),
    "qwen2_moe": Family("Qwen2Moe", "qwen2", experts=True),
    "qwen3": Family("Qwen3Model", "qwen3"),
    "qwen3_5_moe_text": Family("Qwen35Moe", "qwen3_5_moe_text", True, "linear_attention"),
    "qwen3_5_text": Family("Qwen35", "qwen3_5_text", state="linear_attention"),
    "qwen3_moe": Family("Qwen3Moe", "qwen3", experts=True),
    "smollm3": Family("SmolLM3", "smollm3"),
    # A token of text is at one position on all three of their axes, which makes it plain RoPE.
    "qwen2_vl_text": Family("QwenModel", "qwen2"),
    "qwen2_5_vl_text": Family("QwenModel", "qwen2"),
    "qwen3_vl_text": Family("Qwen3Model", "qwen3"),
    "qwen3_vl_moe_text": Family("Qwen3Moe", "qwen3", experts=True),
}
"""By the language model's ``model_type``. A test holds every one to transformers' logits."""

ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}

_HEAD_MULTIPLE = 16  # GroupQueryAttention rotates no other size of head.
_LARGEST = 1 << 32  # Of any size in a config.
_IGNORED = ("clip_qkv", "qk_layernorm", "conv_bias", "mlp_only_layers")
_IGNORED_BY_GEMMA4 = ("hidden_size_per_layer_input", "num_kv_shared_layers")


def generates(architecture: str) -> bool:
    return architecture.endswith(("ForCausalLM", "ForConditionalGeneration"))


def gap(architecture: str, text: Json) -> str | None:
    """Why the builder can't make this language model, as far as its settings say."""
    kind = str(text.get("model_type"))
    if kind == "phimoe":
        return "the builder's graph of it needs CUDA"
    if (family := FAMILIES.get(kind)) is None:
        return "the builder lacks its family"
    if not generates(architecture):
        return "the builder makes only models that generate"
    if text.get("enable_moe_block"):
        return "ONNX Runtime runs experts with its activation, GEGLU, only on CUDA"
    if text.get("num_local_experts") and not family.experts:
        return "the builder leaves out this family's experts"
    if others := set(text.get("layer_types") or ()) - ATTENTION - {family.state}:
        return f"the builder lacks this family's {some(sorted(others))} layers"
    if any(size % _HEAD_MULTIPLE for size in _head_sizes(text)):
        return f"the builder needs heads whose size is a multiple of {_HEAD_MULTIPLE}"
    ignored = [key for key in (*_IGNORED, *_IGNORED_BY_GEMMA4) if text.get(key)]
    ignored += [key for key, wanted in _required(kind).items() if text.get(key, wanted) != wanted]
    if text.get("use_bidirectional_attention") not in (None, False, "vision"):
        ignored.append("use_bidirectional_attention")
    if is_longrope(text) and kind != "phi3":
        ignored.append("LongRoPE")
    return f"the builder can't follow its {some(ignored)}" if ignored else None


def is_longrope(text: Json) -> bool:
    """Whether long texts get other rotations, which only Phi-3's builder can switch to."""
    return bool(_rope(text).get("rope_type") == "longrope")


def _rope(text: Json) -> Json:
    found = text.get("rope_parameters") or text.get("rope_scaling")
    return found if isinstance(found, dict) else {}


def _number(settings: Json, name: str) -> float:
    """0 if it is left out or is no number, which transformers will fill in or refuse."""
    found = settings.get(name)
    return found if isinstance(found, int | float) and 0 < found < _LARGEST else 0


def _head_sizes(text: Json) -> tuple[float, float]:
    """A head's, and that of the part of it that is rotated."""
    heads = _number(text, "num_attention_heads")
    size = _number(text, "head_dim") or (_number(text, "hidden_size") // heads if heads else 0)
    return size, size * (_number(_rope(text), "partial_rotary_factor") or 1) // 1


def _required(kind: str) -> Json:
    """The settings that the builder's experts take for granted."""
    if not FAMILIES[kind].experts:
        return {}
    normalises = {"norm_topk_prob": True} if kind == "lfm2_moe" else {}
    return {"hidden_act": "silu", "decoder_sparse_step": 1} | normalises

"""Of a model that joins text with images or sound, the part that is exported."""

from adapterctl.documents import Json

JOINED = {
    **{name: f"{name}_text" for name in ("gemma3", "gemma4", "gemma4_unified")},
    **{name: f"{name}_text" for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")},
    **{name: f"{name}_text" for name in ("qwen3_5", "qwen3_5_moe")},
    "lfm2_vl": "lfm2",
    "llava": "llama",
    "mistral3": "mistral",
}
"""Models with other senses that give text alone to their language model, and its usual type."""

_LANGUAGE = ("model.language_model.", "lm_head.")


def is_exported(config: Json, parameter: str) -> bool:
    """Of a model with other senses, only the language model is."""
    return config.get("model_type") not in JOINED or parameter.startswith(_LANGUAGE)


def language(config: Json) -> Json:
    """The language model's settings. Older configs of Qwen-VL have them at the top."""
    if (usual := JOINED.get(str(config.get("model_type")))) is None:
        return config
    own: Json = config.get("text_config") or {}
    kind = own.get("model_type", usual)
    return (own or config) | {"model_type": JOINED.get(kind, kind)}

"""genai_config.json: what the graph decides, with the tokens and settings of this export."""

import copy
from collections.abc import Iterable
from typing import Any

from adapterctl.documents import Json
from adapterctl.merging import companions

CONFIG = "genai_config.json"

_SEARCH = (
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "num_beams"),
    *("length_penalty", "no_repeat_ngram_size"),
)
_MARKERS = {
    **dict.fromkeys(("<tool_call>", "<|tool_call|>"), "bot_token_id"),
    **dict.fromkeys(("</tool_call>", "<|/tool_call|>"), "eot_token_id"),
    "<think>": "bor_token_id",
    "</think>": "eor_token_id",
}
_ERRORS_ONLY = 3


def for_traced(config: Any, layers: int, heads: int, head_size: int) -> Json | None:
    """For a decoder that torch traced, if its config says how long a text may be."""
    if not (longest := getattr(config, "max_position_embeddings", None)):
        return None
    decoder = {
        "session_options": {"provider_options": []},
        "filename": "model.onnx",
        "head_size": head_size,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_hidden_layers": layers,
        "num_key_value_heads": heads,
    }
    model = {"type": "decoder", "context_length": longest, "vocab_size": config.vocab_size}
    search = {"max_length": longest, "past_present_share_buffer": False}
    return {"model": model | {"decoder": decoder}, "search": search}


def completed(
    fixed: Json,
    config: Json,
    files: companions.Files,
    apart: Iterable[companions.Files],
    swappable: bool,
) -> Json:
    """``apart`` has the files of adapters that bring their own. Their end tokens stop it too."""
    result, given = copy.deepcopy(fixed), _settings(config, files)
    tokens = companions.added_tokens(files)
    ends = list(dict.fromkeys(end for each in (files, *apart) for end in _ends(config, each)))
    result["model"] |= {
        "bos_token_id": given.get("bos_token_id"),
        "eos_token_id": ends or None,
        "pad_token_id": given.get("pad_token_id", next(iter(ends), None)),
        **{role: tokens[marker] for marker, role in _MARKERS.items() if marker in tokens},
    }
    result["search"] |= {key: given[key] for key in _SEARCH if key in given}
    if swappable:  # ONNX Runtime would print a warning for each optional input.
        result["model"]["decoder"]["session_options"]["log_severity_level"] = _ERRORS_ONLY
    return {name: _set(section) for name, section in result.items()}


def _settings(config: Json, files: companions.Files) -> Json:
    generation = companions.document(files, "generation_config.json")
    return _set(config.get("text_config") or {}) | _set(config) | _set(generation)


def _ends(config: Json, files: companions.Files) -> list[int]:
    given = _settings(config, files).get("eos_token_id")
    # A chat model ends its turn with the tokenizer's end token, which configs often leave out.
    turn = companions.added_tokens(files).get(companions.special_token(files, "eos_token"))
    listed = given if isinstance(given, list) else [given]
    return [end for end in (*listed, turn) if end is not None]


def _set(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}

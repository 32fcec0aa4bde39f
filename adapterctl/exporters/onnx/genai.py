"""genai_config.json: what the graph decides, with the tokens and settings of this export."""

import copy
from collections.abc import Iterable
from typing import Any

from adapterctl.documents import Json
from adapterctl.exporters.onnx.templates import MODEL
from adapterctl.merging import companions

CONFIG, AUDIO = "genai_config.json", "audio_processor_config.json"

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
_WITH_FACTORS = {
    "log_severity_level": 3,  # ONNX Runtime would print a warning for each optional input.
    "enable_mem_pattern": False,  # It would plan every node's memory anew for each token.
}
_UNSTATED_LENGTH = 2048  # It needs one. BLOOM has no limit, and was trained on this many.


def for_traced(config: Any, layers: int, heads: int, head_size: int) -> Json:
    """For a decoder that torch traced. ``heads`` are those of its cache."""
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    queries = config.num_attention_heads
    decoder = session(MODEL, config.hidden_size, layers, queries, heads, head_size)
    longest = next(filter(None, limits), _UNSTATED_LENGTH)
    return fixed("decoder", longest, config.vocab_size, decoder=decoder)


def session(file: str, width: int, layers: int, queries: int, heads: int, head_size: int) -> Json:
    return {
        "session_options": {"provider_options": []},
        "filename": file,
        "head_size": head_size,
        "hidden_size": width,
        "num_attention_heads": queries,
        "num_hidden_layers": layers,
        "num_key_value_heads": heads,
    }


def fixed(kind: str, longest: int, vocabulary: int, **sessions: Json) -> Json:
    return {
        "model": {"type": kind, "context_length": longest, "vocab_size": vocabulary} | sessions,
        "search": {"max_length": longest, "past_present_share_buffer": False},
    }


def audio_steps(config: Json) -> Json:
    """How onnxruntime-genai turns a recording into Whisper's features."""
    frames = {"n_fft": 400, "hop_length": 160}
    steps = {
        "AudioDecoder": {"target_sample_rate": 16_000, "stereo_to_mono": 1},
        "STFTNorm": frames | {"frame_length": 400},
        "LogMelSpectrum": frames | {"chunk_size": 30, "n_mel": config.get("num_mel_bins", 80)},
    }
    sequence = [{"operation": {"name": n, "type": n, "attrs": a}} for n, a in steps.items()]
    return {"feature_extraction": {"sequence": sequence}}


def completed(
    decided: Json,
    config: Json,
    files: companions.Files,
    apart: Iterable[companions.Files],
    swappable: bool,
) -> Json:
    """``apart`` has the files of adapters that bring their own. Their end tokens stop it too."""
    result, given = copy.deepcopy(decided), _settings(config, files)
    tokens = companions.added_tokens(files)
    ends = list(dict.fromkeys(end for each in (files, *apart) for end in _ends(config, each)))
    result["model"] |= {
        "bos_token_id": given.get("bos_token_id"),
        "eos_token_id": ends or None,
        "pad_token_id": given.get("pad_token_id", next(iter(ends), None)),
        **{role: tokens[marker] for marker, role in _MARKERS.items() if marker in tokens},
    }
    result["search"] |= {key: given[key] for key in _SEARCH if key in given}
    if swappable:
        result["model"]["decoder"]["session_options"] |= _WITH_FACTORS
    return {name: _set(section) for name, section in result.items()}


def _settings(config: Json, files: companions.Files) -> Json:
    generation = companions.document(files, "generation_config.json")
    return _set(config.get("text_config") or {}) | _set(config) | _set(generation)


def _ends(config: Json, files: companions.Files) -> list[int]:
    given = _settings(config, files).get("eos_token_id")
    # A chat model ends its turn with the tokenizer's end token, which configs often leave out.
    turn = companions.added_tokens(files).get(companions.special_token(files, "eos_token"))
    listed = given if isinstance(given, list) else [given]
    return [end for end in (*listed, turn) if isinstance(end, int)]


def _set(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}

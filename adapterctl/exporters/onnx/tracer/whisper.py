"""Whisper as onnxruntime-genai runs it: the encoder fills cross-attention's cache, once."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from adapterctl.documents import Json
from adapterctl.exporters.onnx import genai
from adapterctl.exporters.onnx.templates import ENCODER, WITH_PAST
from adapterctl.exporters.onnx.weights.recipes import Recipe

_POSITIONS = 1500  # Of 30 seconds. onnxruntime-genai takes no other number.


def is_whisper(model: Any) -> bool:
    return type(model).__name__ == "WhisperForConditionalGeneration"


def with_past(decoder: ir.Model, weights: dict[str, Recipe]) -> tuple[ir.Model, dict[str, Recipe]]:
    """A copy of the decoder that only reads cross-attention's cache, and so never copies it."""
    graph = (model := decoder.clone()).graph
    inputs = {value.name: value for value in graph.inputs}
    states = inputs["encoder_hidden_states"]
    for present in [value for value in graph.outputs if ".encoder." in str(value.name)]:
        past = inputs[str(present.name).replace("present", "past_key_values")]
        assert past.shape is not None
        assert states.shape is not None
        # With a fixed length, an empty cache is an error and not a transcript of nothing.
        past.shape = ir.Shape([*past.shape[:2], states.shape[1], past.shape[3]])
        graph.outputs.remove(present)
        present.replace_all_uses_with(past)
    passes.RemoveUnusedNodesPass()(model)
    graph.inputs.remove(states)
    return model, {name: recipe for name, recipe in weights.items() if name in graph.initializers}


def settings(config: Any) -> Json | None:
    """The graphs' part of genai_config.json."""
    if config.max_source_positions != _POSITIONS:
        return None

    def session(file: str, layers: int, heads: int) -> Json:
        return genai.session(file, config.d_model, layers, heads, heads, config.d_model // heads)

    encoder = session(ENCODER, config.encoder_layers, config.encoder_attention_heads)
    encoder["inputs"] = {"audio_features": "input_features"}
    encoder["outputs"] = {"encoder_hidden_states": "last_hidden_state"}
    encoder["outputs"] |= _names("cross_present", "present.%d.encoder")
    decoder = session(WITH_PAST, config.decoder_layers, config.decoder_attention_heads)
    decoder["inputs"] = _names("past", "past_key_values.%d.decoder")
    decoder["inputs"] |= _names("cross_past", "past_key_values.%d.encoder")
    decoder["outputs"] = _names("present", "present.%d.decoder")
    longest = config.max_target_positions
    return genai.fixed("whisper", longest, config.vocab_size, encoder=encoder, decoder=decoder)


def _names(role: str, prefix: str) -> Json:
    return {f"{role}_{kind}_names": f"{prefix}.{kind}" for kind in ("key", "value")}

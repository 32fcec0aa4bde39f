"""A transformers model as functions of flat tensors, under the names that ONNX users expect."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.cache_utils import DummyLayer, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from adapterctl.errors import InputError
from adapterctl.exporters.onnx.templates import DECODER, ENCODER, MODEL
from adapterctl.exporters.onnx.tracer import whisper

Tensors = dict[str, torch.Tensor]
Axes = dict[int, str]

# All different, and none 0 or 1, which torch.export would take to be fixed.
_BATCH, _PAST, _NEW, _ENCODED, _SAMPLES = 2, 3, 5, 7, 4000
_DEFAULT_IMAGE = 224
_BATCHED = {0: "batch_size"}
_TOKENS = _BATCHED | {1: "sequence_length"}


@dataclass(frozen=True, slots=True)
class Interface:
    call: Callable[[Tensors], Tensors]
    examples: Tensors
    axes: dict[str, Axes]  # The dynamic ones, of each input and of some outputs.


def of(model: Any, image_size: list[int] | None) -> dict[str, Interface]:
    """By file name."""
    if not model.can_generate():
        return {MODEL: _encoder(model, model, image_size)}
    if not model.config.is_encoder_decoder:
        return {MODEL: _decoder(model)}
    encoder = _encoder(model, model.get_encoder(), image_size)
    first = _filling_cache(model, encoder) if whisper.is_whisper(model) else encoder
    return {ENCODER: first, DECODER: _cross_decoder(model, encoder)}


def _ids(length: int) -> torch.Tensor:
    return torch.ones(_BATCH, length, dtype=torch.int64)


def _encoder(model: Any, module: Any, image_size: list[int] | None) -> Interface:
    config, main = model.config, model.main_input_name
    accepts = inspect.signature(module.forward).parameters
    axes = _BATCHED
    if main == "input_ids":
        names = [main, "attention_mask"]
        names += ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
        examples, axes = {name: _ids(_ENCODED) for name in names}, _TOKENS
        if isinstance(end := getattr(config, "eos_token_id", None), int):
            examples[main][:, -1] = end  # Where BART's classifier looks.
    elif main == "pixel_values":
        side: Any = getattr(config, "image_size", _DEFAULT_IMAGE)
        sides = image_size or ([side, side] if isinstance(side, int) else side)
        examples = {main: torch.zeros(_BATCH, getattr(config, "num_channels", 3), *sides)}
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        examples = {main: torch.zeros(_BATCH, config.num_mel_bins, 2 * config.max_source_positions)}
    elif main == "input_values":
        examples, axes = {main: torch.zeros(_BATCH, _SAMPLES)}, _BATCHED | {1: "samples"}
    else:
        raise InputError(f"{type(model).__name__} takes {main}, for which there is no ONNX export.")
    examples = {n: t.to(model.dtype) if t.is_floating_point() else t for n, t in examples.items()}
    options = {"use_cache": False} if "use_cache" in accepts else {}

    def call(inputs: Tensors) -> Tensors:
        output = module(**inputs, **options)
        found = {name: value for name, value in output.items() if torch.is_tensor(value)}
        if "logits" in found:  # A detector's boxes stay.
            return {name: t for name, t in found.items() if not name.endswith("hidden_state")}
        return found

    return Interface(call, examples, dict.fromkeys(examples, axes))


def _flat(cache: Any, prefix: str, role: str = "") -> Tensors:
    return {
        f"{prefix}.{index}.{role}{name}": tensor
        for index, layer in enumerate(cache.layers)
        for name, tensor in (("key", layer.keys), ("value", layer.values))
    }


def cache_of(inputs: Tensors, role: str = "") -> DynamicCache:
    """With no config, it keeps every position, and a sliding window is the mask's affair."""
    cache, index = DynamicCache(), 0
    while (key := f"past_key_values.{index}.{role}key") in inputs:
        cache.update(inputs[key], inputs[key.removesuffix("key") + "value"], index)
        index += 1
    return cache


def _cache_axes(past: Tensors, before: str, after: str) -> dict[str, Axes]:
    present = [name.replace("past_key_values", "present") for name in past]
    return dict.fromkeys(past, _BATCHED | {2: before}) | dict.fromkeys(
        present, _BATCHED | {2: after}
    )


def _decoder(model: Any) -> Interface:
    accepts = inspect.signature(model.forward).parameters
    cache = DynamicCache(config=model.config)
    kinds = (DynamicLayer, DummyLayer)  # The second reads another layer's cache.
    if "cache" not in accepts or not all(isinstance(layer, kinds) for layer in cache.layers):
        raise InputError(
            f"{type(model).__name__} keeps a state that is no KV cache, so it has no ONNX graph.",
            hint="`adapterctl merge` writes it as a checkpoint.",
        )
    model(input_ids=_ids(_PAST), cache=(cache := DynamicCache()), use_cache=True)
    tokens = {"input_ids": _ids(_NEW), "attention_mask": _ids(_PAST + _NEW)}
    tokens |= {"position_ids": _ids(_NEW)} if "position_ids" in accepts else {}
    past = {name: t.contiguous() for name, t in _flat(cache, "past_key_values").items()}

    def call(inputs: Tensors) -> Tensors:
        cache = cache_of(inputs)
        output = model(**{name: inputs[name] for name in tokens}, cache=cache, use_cache=True)
        return {"logits": output.logits} | _flat(cache, "present")

    axes = dict.fromkeys(tokens, _TOKENS)
    axes["attention_mask"] = _BATCHED | {1: "total_sequence_length"}
    axes |= _cache_axes(past, "past_sequence_length", "total_sequence_length")
    return Interface(call, tokens | past, axes)


def _filling_cache(model: Any, encoder: Interface) -> Interface:
    """The encoder, with cross-attention's keys and values. The rest of attention is dead code."""

    def call(inputs: Tensors) -> Tensors:
        outputs, cache = encoder.call(inputs), DynamicCache()
        states = outputs["last_hidden_state"]
        for layer in model.get_decoder().layers:
            layer.encoder_attn(states[:, :1], key_value_states=states, cache=cache)
        return outputs | _flat(cache, "present", "encoder.")

    return replace(encoder, call=call)


def _cross_decoder(model: Any, encoder: Interface) -> Interface:
    """One graph serves the first step and the rest.

    Cross-attention takes keys and values from its cache for as many of the encoder's positions as
    that holds, and works out the others: all of them at the first step, and none after it.
    """
    states = encoder.call(encoder.examples)["last_hidden_state"].contiguous()
    tokens, axes = {"input_ids": _ids(_NEW)}, {"input_ids": _TOKENS}
    tokens["encoder_hidden_states"], axes["encoder_hidden_states"] = states, _BATCHED
    if "attention_mask" in encoder.examples:
        tokens["encoder_attention_mask"] = _ids(_ENCODED)
        axes |= dict.fromkeys(list(tokens)[1:], _BATCHED | {1: "encoder_sequence_length"})

    def call(inputs: Tensors) -> Tensors:
        own, cross = cache_of(inputs, "decoder."), cache_of(inputs, "encoder.")
        whole, cache = inputs["encoder_hidden_states"], EncoderDecoderCache(own, cross)
        unseen = whole[:, cross.get_seq_length() :]
        cache.is_updated = {}

        def shorten(_: Any, args: Any, kwargs: Any) -> Any:
            is_cross = kwargs.get("key_value_states") is whole
            return (args, kwargs | {"key_value_states": unseen}) if is_cross else None

        modules = model.get_decoder().modules()
        hooks = [module.register_forward_pre_hook(shorten, with_kwargs=True) for module in modules]
        output = model(
            encoder_outputs=BaseModelOutput(whole),
            attention_mask=inputs.get("encoder_attention_mask"),
            decoder_input_ids=inputs["input_ids"],
            cache=cache,
            use_cache=True,
        )
        for hook in hooks:
            hook.remove()
        present = _flat(own, "present", "decoder.") | _flat(cross, "present", "encoder.")
        return {"logits": output.logits} | present

    pasts: Tensors = {}
    for role, length, before, after in (
        ("decoder", _PAST, "past_sequence_length", "total_sequence_length"),
        ("encoder", _PAST + 1, "past_encoder_length", "encoder_sequence_length"),
    ):
        past = {
            name.replace("present", "past_key_values"): tensor[:, :, :length].contiguous()
            for name, tensor in call(tokens).items()
            if f".{role}." in name
        }
        pasts, axes = pasts | past, axes | _cache_axes(past, before, after)
    return Interface(call, tokens | pasts, axes)

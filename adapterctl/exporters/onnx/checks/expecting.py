"""What an export should put out: its adapter attached by PEFT, to the base as it was trained."""

import gc
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from transformers.pytorch_utils import Conv1D

from adapterctl.exporters.onnx.checks import windows
from adapterctl.exporters.onnx.checks.rounding import Rounded, rounding
from adapterctl.exporters.onnx.checks.running import CONTINUED, Arrays, Probe
from adapterctl.exporters.onnx.tracer import interfaces
from adapterctl.exporters.onnx.weights.recipes import Array
from adapterctl.runtime import loading, probes
from adapterctl.runtime.attaching import attach
from adapterctl.runtime.loading import Reference

WAY_OUT = "--no-verify exports without running the model."

_ROWS = 3
_LENGTHS = (24, 17, 11)  # Unequal, so that a batch has padding. None is a length that was traced.
_SAMPLES = 6000
_WORTH_COLLECTING = 1_000_000  # Parameters. A collection takes longer than a tiny model's check.


@dataclass(frozen=True, slots=True)
class Expected:
    """For each row of the probe, and then for the one that follows its cache.

    The rounded ones have the quantiser's errors added to each layer.
    """

    probe: Probe
    generates: bool
    base: list[Arrays]
    attached: list[Arrays]
    rounded_base: list[Arrays]
    rounded: list[Arrays]
    off_by_one: list[Array]  # How a narrower window, and a wider one, move the last row's logits.


def expect(
    reference: Reference, graph: onnx.GraphProto, padding: int | None, rounded: Rounded | None
) -> Expected:
    """``graph`` is the one that takes the model's inputs."""
    with loading.inference(WAY_OUT):
        model, _ = loading.load_base(reference)
        model.set_attn_implementation("eager")  # The others leave out Gemma 2's cap on scores.
        if padding is not None:  # A decoder's classifier may have got it from the adapter.
            model.config.pad_token_id = padding
        probe = _probe(model, reference, graph, getattr(model.config, "pad_token_id", None) or 0)
        conv1d = {path for path, module in model.named_modules() if isinstance(module, Conv1D)}
        rounded_base = base = _respond(model, probe)
        if rounded:
            with rounding(model, rounded, rounded.base, conv1d):
                rounded_base = _respond(model, probe)
        attach(model, reference.attachments)
        wanted = attached = _respond(model, probe) if reference.attachments else base
        caches = (windows.shifted(probe.cache, by) for by in (-1, 1) if probe.cache)
        off_by_one = [_continue(model, probe, each) - attached[-1]["logits"] for each in caches]
        if rounded:
            with rounding(model, rounded, rounded.stored, conv1d):
                wanted = _respond(model, probe)
    generates, is_large = model.can_generate(), model.num_parameters() > _WORTH_COLLECTING
    del model
    if is_large:  # PEFT's layers refer to one another, so the weights would linger.
        gc.collect()
    return Expected(probe, generates, base, attached, rounded_base, wanted, off_by_one)


def _probe(model: Any, reference: Reference, graph: onnx.GraphProto, padding: int) -> Probe:
    random, first = np.random.default_rng(0), graph.input[0]
    rows: list[Array] = []
    if first.name == "input_ids" or model.can_generate():
        trained = probes.trained_tokens([each.binding for each in reference.attachments])
        texts = probes.token_rows(model, reference.base, trained, torch.Generator().manual_seed(0))
        rows = [np.array([*t[:-1][: n - 1], t[-1]]) for t, n in zip(texts, _LENGTHS, strict=True)]
    if rows and not model.can_generate():
        length = len(rows[0]) + windows.extra_tokens(model.config, len(rows[0]))
        rows[0] = np.append(np.resize(rows[0][:-1], length - 1), rows[0][-1])
    if first.name == "input_ids":
        inputs = {first.name: rows, "attention_mask": [np.ones_like(row) for row in rows]}
        if any(port.name == "token_type_ids" for port in graph.input):
            inputs["token_type_ids"] = [np.arange(len(row)) * 2 // len(row) for row in rows]
    else:
        shape = [axis.dim_value or _SAMPLES for axis in first.type.tensor_type.shape.dim[1:]]
        inputs = {first.name: list(random.standard_normal((_ROWS, *shape), np.float32))}
    cache = windows.made_up_cache(model.config, graph, CONTINUED)
    return Probe(dict(inputs), [row[: min(map(len, rows))] for row in rows], padding, cache)


def _respond(model: Any, probe: Probe) -> list[Arrays]:
    """One pass over one batch, padded on the right, with no cache: unlike most of the cases."""
    inputs = {name: torch.from_numpy(values) for name, values in probe.batch(range(_ROWS)).items()}
    is_pair = model.config.is_encoder_decoder and model.can_generate()
    if is_pair:
        inputs["decoder_input_ids"] = torch.from_numpy(np.stack(probe.targets))
    outputs = {n: t.numpy() for n, t in model(**inputs).items() if torch.is_tensor(t)}
    rows = [{name: values[row] for name, values in outputs.items()} for row in range(_ROWS)]
    if is_pair or "input_ids" not in inputs:
        return rows
    width = inputs["input_ids"].shape[1]
    rows = [
        {name: v[: len(tokens)] if v.shape[:1] == (width,) else v for name, v in row.items()}
        for row, tokens in zip(rows, probe.inputs["input_ids"], strict=True)
    ]
    return [*rows, {"logits": _continue(model, probe, probe.cache)}] if probe.cache else rows


def _continue(model: Any, probe: Probe, past: Arrays) -> Array:
    cache = interfaces.cache_of({name: torch.from_numpy(v) for name, v in past.items()})
    tokens = torch.from_numpy(probe.inputs["input_ids"][0][None, :CONTINUED])
    mask = tokens.new_ones(1, probe.cached + CONTINUED)
    output = model(input_ids=tokens, attention_mask=mask, cache=cache, use_cache=True)
    return np.asarray(output.logits[0])

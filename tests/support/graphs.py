"""Run exported graphs as a user would, with none of the exporter's own code."""

import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import onnxruntime_genai

from tests.support.zoo import IDS

BUILT = {"head_dim": 16, "hidden_size": 64}
"""The smallest heads that onnxruntime-genai's graphs take."""


def session(folder, graph="model.onnx"):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(folder / graph, options)


def run(folder, graph="model.onnx", adapter=None, **given):
    """The outputs by name. What is not given is one row of `IDS`, and an empty cache."""
    opened, options = session(folder, graph), onnxruntime.RunOptions()
    if adapter:
        (loaded := onnxruntime.LoraAdapter()).Load(str(folder / adapter))
        options.add_active_adapter(loaded)
    ids = np.asarray(given.get("input_ids", IDS))
    defaults = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    defaults |= {"token_type_ids": 0 * ids, "position_ids": np.ones_like(ids).cumsum(1) - 1}
    feed = {}
    for port in opened.get_inputs():
        if port.name in given | defaults:
            feed[port.name] = np.asarray((defaults | given)[port.name])
        else:
            kind = np.float16 if "16" in port.type else np.float32
            sizes = (size if isinstance(size, int) else 0 for size in port.shape[1:])
            feed[port.name] = np.zeros((len(ids), *sizes), kind)
    names = [port.name for port in opened.get_outputs()]
    return dict(zip(names, opened.run(None, feed, options), strict=True))


def logits(folder, **given):
    return run(folder, **given)["logits"]


def gap(found, wanted):
    return float(np.abs(np.asarray(found, np.float32) - np.asarray(wanted)).max())


def generator(model, adapters=None, active=None):
    """An onnxruntime-genai generator that has read `IDS`."""
    settings = onnxruntime_genai.GeneratorParams(model)
    settings.set_search_options(max_length=40)
    found = onnxruntime_genai.Generator(model, settings)
    if active:
        found.set_active_adapter(adapters, active)
    found.append_tokens(IDS[0].numpy())
    return found


def genai_model(folder):
    config = onnxruntime_genai.Config(str(folder))
    alone = {"session_options": {"intra_op_num_threads": 1}}
    config.overlay(json.dumps({"model": {"encoder": alone, "decoder": alone}}))
    return onnxruntime_genai.Model(config)


def transcriber(model, recording, prompt):
    """A generator that has heard a recording, and the features that it made of it."""
    audios = onnxruntime_genai.Audios.open(str(recording))
    inputs = model.create_multimodal_processor()([prompt], audios=audios)
    found = onnxruntime_genai.Generator(model, onnxruntime_genai.GeneratorParams(model))
    features = inputs["audio_features"].as_numpy().copy()
    found.set_inputs(inputs)
    return found, features


def genai_adapters(model):
    return onnxruntime_genai.Adapters(model)

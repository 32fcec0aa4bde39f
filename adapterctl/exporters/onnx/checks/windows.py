"""Reach past a model's window of attention, without the cost of a text that long."""

from typing import Any

import numpy as np
import onnx

from adapterctl.exporters.onnx.checks.running import Arrays

_NAMES = ("sliding_window", "attention_chunk_size", "window_size")
_WIDEST, _WIDEST_IN_A_TEXT = 8192, 512
_BEYOND, _EDGE = 4, 16  # Positions: of the cache outside the window, and with values in them.
_WEIGHT = 1 / 128  # Of each of those values, in what attention puts out.


def _window(config: Any, widest: int, more: int) -> int:
    """0 if there is none, or if a text can't be ``more`` tokens longer than it."""
    text = config.get_text_config()
    if longest := getattr(text, "max_position_embeddings", None):
        widest = min(widest, longest - more)
    sizes = (getattr(text, name, None) for name in _NAMES)
    return next((size for size in sizes if isinstance(size, int) and 0 < size <= widest), 0)


def extra_tokens(config: Any, length: int) -> int:
    """For a model with no cache: how many to add to a text, so that it outgrows the window."""
    return _window(config, _WIDEST_IN_A_TEXT, length)


def made_up_cache(config: Any, graph: onnx.GraphProto, length: int) -> Arrays:
    """One that the window's edge moves through, as ``length`` tokens follow it. It may be empty.

    Its keys are zeros, so each position gets an equal and tiny share of attention. The oldest
    have values large enough to make up for that, and a window that is off by one shows.
    """
    ports = [port for port in graph.input if port.name.startswith("past")]
    window = _window(config, _WIDEST, _BEYOND + length)
    if not window or not all(port.name.endswith((".key", ".value")) for port in ports):
        return {}
    random, cache = np.random.default_rng(0), {}
    for port in ports:
        _, heads, _, size = (axis.dim_value for axis in port.type.tensor_type.shape.dim)
        cache[port.name] = values = np.zeros((1, heads, window + _BEYOND, size), np.float32)
        if port.name.endswith(".value"):
            edge = values[:, :, 1:-1][:, :, :_EDGE]  # `shifted` takes either end to the other.
            edge += random.standard_normal(edge.shape, np.float32) * max(window * _WEIGHT, 1)
    return cache


def shifted(cache: Arrays, positions: int) -> Arrays:
    """To a model, it is as if the window were wider by so many. Full attention sees no change."""
    return {n: np.roll(v, positions, 2) if n.endswith(".value") else v for n, v in cache.items()}

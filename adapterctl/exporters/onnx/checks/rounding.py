"""Give a PyTorch model the errors that quantising makes in its graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.weights import arranging, quantising
from adapterctl.exporters.onnx.weights.recipes import Array, Part, Recipe
from adapterctl.exporters.onnx.weights.writing import Merger


@dataclass(frozen=True, slots=True)
class Rounded:
    """The parameters that a graph has quantised, and the values that they were quantised from."""

    parameters: Sequence[str]
    bits: int
    dtype: str
    base: Source
    stored: Source


@contextmanager
def rounding(model: Any, rounded: Rounded, source: Source, conv1d: set[str]) -> Iterator[None]:
    """Have each layer add the error that quantising ``source`` makes in it.

    That error can be many times the adapter's effect. With it on both sides it cancels, and a
    quantised graph is held as tightly as a float one: it passes only if ``source`` was right.
    """
    shapes = source.shapes

    def add_error(name: str, is_conv1d: bool, _: Any, args: Any, output: Any) -> Any:
        part = Part(name, 0, shapes[name][0])
        recipe = Recipe(rounded.dtype, shapes[name], (part,), transposed=not is_conv1d)
        matrix = arranging.whole(recipe, Merger(source))
        return output + args[0] @ torch.from_numpy(
            quantising.round_trip(matrix, rounded.bits) - matrix
        )

    def move_experts(sign: int) -> None:
        for name in source.experts:
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            module = module.get_base_layer() if hasattr(module, "base_layer") else module
            values = getattr(module, leaf).detach().numpy()
            _move(values, source, name, rounded.dtype, rounded.bits, sign)

    hooks = []
    for name in (name for name in rounded.parameters if name not in source.experts):
        path = name.rpartition(".")[0]
        hook = partial(add_error, name, path in conv1d)
        hooks.append(model.get_submodule(path).register_forward_hook(hook))
    move_experts(1)
    yield
    move_experts(-1)
    for each in hooks:
        each.remove()


def _move(values: Array, source: Source, name: str, dtype: str, bits: int, sign: int) -> None:
    """Experts are no layers, so their error is added to their ``values``, or taken from them."""
    is_transposed, merger = source.experts[name].is_transposed, Merger(source)
    for index, own in enumerate(values):
        part = Part(name, index * len(own), (index + 1) * len(own))
        matrix = arranging.whole(Recipe(dtype, own.shape, (part,), not is_transposed), merger)
        error = np.float32(sign) * (quantising.round_trip(matrix, bits) - matrix)
        own += error if is_transposed else error.T

"""What quantising does to experts. They are no layers, so their error goes into their weights."""

import numpy as np

from adapterctl.exporters.onnx import arranging, quantising
from adapterctl.exporters.onnx.recipes import Array, Part, Recipe
from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.writing import Merger


def add_error(values: Array, source: Source, name: str, dtype: str, bits: int, sign: int) -> None:
    """Add to ``values``, or take from them, the error that quantising ``source`` makes."""
    is_transposed, merger = source.experts[name].is_transposed, Merger(source)
    for index, own in enumerate(values):
        part = Part(name, index * len(own), (index + 1) * len(own))
        matrix = arranging.whole(Recipe(dtype, own.shape, (part,), not is_transposed), merger)
        error = np.float32(sign) * (quantising.round_trip(matrix, bits) - matrix)
        own += error if is_transposed else error.T

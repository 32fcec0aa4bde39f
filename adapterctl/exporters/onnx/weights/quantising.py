"""Quantise a weight with ONNX Runtime's block quantiser, and work out what that does to it."""

import functools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from adapterctl.exporters.onnx.weights import arranging
from adapterctl.exporters.onnx.weights.recipes import BLOCK_SIZE, Array, Recipe

BITS = {"int8": 8, "int4": 4}
DELICATE = re.compile(r"\.(moe\.router|linear_attn\.[ab]_proj)\.")
"""Small weights that stay in floats, because they choose experts or set a state's decay."""


@contextmanager
def logging_left_alone() -> Iterator[None]:
    """Importing the quantiser calls ``logging.basicConfig``, unless the root has a handler."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@functools.cache
def quantiser(bits: int) -> Any:
    with logging_left_alone():
        from onnxruntime.quantization import matmul_nbits_quantizer as library
    settings = library.DefaultWeightOnlyQuantConfig(BLOCK_SIZE, is_symmetric=True, bits=bits)
    return library.DefaultWeightOnlyQuantizer(settings)


def chunks(recipe: Recipe, tiles: arranging.Tiles) -> Iterator[Array]:
    """The codes, then the scales. Each output is quantised apart from the others."""
    assert recipe.bits
    every = []
    for each in recipe.matrices():
        bands = arranging.slabs(each, tiles) if each.transposed else [arranging.whole(each, tiles)]
        for band in bands:
            codes, scales, _ = quantiser(recipe.bits).qbits_block_quant(band)
            every.append(scales)
            yield codes
    yield from every


def round_trip(matrix: Array, bits: int) -> Array:
    """The values that MatMulNBits takes ``matrix``, which is (in, out), to have."""
    codes, scales, _ = quantiser(bits).qbits_block_quant(np.ascontiguousarray(matrix))
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, BLOCK_SIZE)
    values: Array = codes.astype(np.float32)
    values -= 1 << (bits - 1)
    values *= scales[..., None]
    return values.reshape(len(scales), -1)[:, : len(matrix)].T

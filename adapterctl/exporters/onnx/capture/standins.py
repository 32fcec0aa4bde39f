"""The model with made-up weights, which is what the exporters are shown.

Real weights would mislead them: they drop a bias that is all zeros, and keep one of two norms that
are equal, though the next adapter may change either. Here every parameter has values of its own,
tied ones too. Each is a short random line read at several strides, so it takes next to no memory.
"""

import itertools
from typing import Any

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from adapterctl.checkpoints.files import CONFIG
from adapterctl.checkpoints.tensors import FLOAT_NAMES, Shape
from adapterctl.documents import render, unpacked
from adapterctl.errors import InputError, some
from adapterctl.exporters.onnx import senses
from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.weights.recipes import TYPES, Array

_STRIDES = (61, 17, 7, 3, 1)  # All different, so that no transpose equals the original.
_LEVELS = 1024  # On this grid, float16 adds 1 exactly.
_MINIATURE = (2, 12, 20)  # The builder copies every expert, and never looks at their sizes.


def build(source: Source, dtype: str) -> Any:
    kind = getattr(transformers, source.architecture)
    with unpacked({CONFIG: render(source.config)}) as folder:  # A file's infinities are encoded.
        config = kind.config_class.from_pretrained(folder)
    with no_init_weights():
        model = kind._from_config(
            config, dtype=getattr(torch, FLOAT_NAMES[dtype]), attn_implementation="eager"
        )
    shapes, random = source.shapes, np.random.default_rng(0)
    if getattr(model, "pooler", None) and not any(n.startswith("pooler.") for n in shapes):
        model.pooler = None  # A masked language model's checkpoint has none.
    for name, _ in list(model.base_model.named_children()):
        if not senses.is_exported(source.config, f"model.{name}."):
            setattr(model.base_model, name, None)
    state = model.state_dict(keep_vars=True)
    if lacking := [
        name
        for name, tensor in state.items()
        if shapes.get(name) != tensor.shape and (name in shapes or tensor.requires_grad)
    ]:
        raise InputError(f"{source.architecture} needs {some(lacking)}, in its config's shapes.")
    # What no checkpoint holds, such as Marian's table of positions, is made as on loading.
    for path in dict.fromkeys(name.rpartition(".")[0] for name in state if name not in shapes):
        model._init_weights(model.get_submodule(path))
    wide = set(model._keep_in_fp32_modules or ())
    singles = itertools.count(1)
    for name in (name for name in state if name in shapes):
        shape = _MINIATURE if name in source.experts else shapes[name]
        values = _made_up(shape, "F32" if wide & set(name.split(".")) else dtype, random)
        if values.size == 1:  # Chance would not tell these apart.
            values.fill(next(singles) / _LEVELS)
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, torch.nn.Parameter(torch.from_numpy(values)))
    return model.eval().requires_grad_(False)


def values_of(model: Any, source: Source) -> dict[str, Array]:
    return {name: t.numpy() for name, t in model.state_dict().items() if name in source.steps}


def _made_up(shape: Shape, dtype: str, random: np.random.Generator) -> Array:
    strides = _STRIDES[len(_STRIDES) - len(shape) :]
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    line = (random.integers(1, _LEVELS, length) / _LEVELS).astype(TYPES[dtype])
    return np.lib.stride_tricks.as_strided(line, shape, [s * line.itemsize for s in strides])

"""Merge the methods whose arithmetic is PEFT's, with PEFT's own layer. Slow to import."""

import copy
import dataclasses
import importlib
import logging
import sys
import threading
from typing import Any

import numpy as np
import peft
import torch
from transformers.pytorch_utils import Conv1D

from adapterctl.adapters import settings
from adapterctl.adapters.binding import Binding, Bound
from adapterctl.adapters.keys import PEFT_PREFIX
from adapterctl.adapters.updates import ThroughPeft
from adapterctl.checkpoints.architectures import quietly
from adapterctl.checkpoints.layout import Parameter
from adapterctl.checkpoints.tensors import Float32Array, Tensor
from adapterctl.documents import Json
from adapterctl.errors import InputError, some

_CONVOLUTIONS: dict[int, Any] = {3: torch.nn.Conv1d, 4: torch.nn.Conv2d, 5: torch.nn.Conv3d}
_AGREEMENT = 1e-3
_PROBE_ROWS = 16

STANDARD_LAYERS = (torch.nn.Linear, torch.nn.Embedding, Conv1D, *_CONVOLUTIONS.values())


def import_bitsandbytes() -> None:
    """PEFT imports it for every adapter. On some processors that fetches code from the Hub."""
    if "bitsandbytes" in sys.modules:
        return
    kernels, log = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], log.disabled = None, True  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        log.disabled = False
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def _config_class(config: Json) -> Any:
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(config["peft_type"])]


def peft_config(config: Json, **changes: Any) -> Any:
    import_bitsandbytes()
    kind = _config_class(config)
    fields = {field.name for field in dataclasses.fields(kind) if field.init} - {"runtime_config"}
    return kind(**{name: value for name, value in (config | changes).items() if name in fields})


def unknown_fields(config: Json) -> list[str]:
    kind = _config_class(config)
    known = {field.name for field in dataclasses.fields(kind)} | settings.DESCRIPTIVE
    return [
        settings.unknown_field(name, v) for name, v in config.items() if v and name not in known
    ]


def to_torch(tensor: Tensor) -> torch.Tensor:
    if tensor.dtype == "I64":
        return torch.tensor(tensor.bytes().view(np.int64).reshape(tensor.shape))
    return torch.tensor(tensor.values())


def load_all(model: Any, state: dict[str, torch.Tensor]) -> None:
    """Load an adapter's tensors. Left alone, PEFT would warn of strays and run the bare base."""
    loaded: Any = peft.set_peft_model_state_dict(model, state)
    # It loads a learned prompt by another route, and lists it here all the same.
    prompts = {"prompt_embeddings"} if model.active_peft_config.is_prompt_learning else set()
    if strays := [key for key in loaded.unexpected_keys if key not in prompts]:
        raise ValueError(f"it has no place for {some(strays)}")
    saved = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    missing, unsaved = set(loaded.missing_keys), saved.keys() - state.keys()
    held = {id(p) for name, p in model.named_parameters() if name not in missing}
    absent = [
        name
        for name, parameter in model.named_parameters()
        if id(parameter) not in held and name.replace(".default", "") in unsaved
    ]
    if absent:
        raise ValueError(f"the adapter lacks {some(absent)}")


class PeftLayers:
    """An adapter attached to a skeleton of its modules, which get their weights one at a time."""

    def __init__(self, binding: Binding) -> None:
        self._label = binding.adapter.label
        self._lock = threading.Lock()
        skeleton = torch.nn.Module()
        modules: dict[str, tuple[str, ...]] = {}
        for bound in binding.bound:
            if isinstance(bound.update, ThroughPeft) and bound.place.parameter.endswith("weight"):
                biased = bound.place.parameter.removesuffix("weight") + "bias"
                layer = _layer(
                    binding.parameter(bound.place.parameter), biased in binding.layout.parameters
                )
                _insert(skeleton, bound.entry.module, layer)
                modules[bound.entry.module] = bound.update.keys
        tensors = binding.adapter.tensors
        state = {PEFT_PREFIX + k: to_torch(tensors[k]) for keys in modules.values() for k in keys}
        state |= {key: to_torch(t) for key, t in tensors.items() if key.startswith("base_model.")}
        try:
            with quietly(), torch.random.fork_rng(devices=[]):
                config = peft_config(binding.adapter.config, task_type=None, modules_to_save=None)
                self._model = peft.get_peft_model(skeleton, config).eval()
                load_all(self._model, state)
        except Exception as error:  # Each method fails in its own way.
            raise InputError(f"PEFT can't load {self._label}: {error}") from error

    def merged(self, bound: Bound, values: Float32Array) -> Float32Array:
        """The weight or bias ``values`` with the adapter merged in, in float32."""
        leaf = bound.place.parameter.rpartition(".")[2]
        with self._lock, torch.no_grad(), quietly():
            # A copy, because some layers hold on to the weight that they were merged into.
            layer = copy.deepcopy(self._model.base_model.model.get_submodule(bound.entry.module))
            inner = layer.get_base_layer()
            for name, parameter in inner.named_parameters():
                parameter.data = (
                    torch.tensor(values) if name == leaf else torch.zeros(parameter.shape)
                )
            try:
                self._merge_and_check(layer, inner)
            except Exception as error:
                raise InputError(f"PEFT can't merge {bound.entry.module}: {error}") from error
            return np.asarray(getattr(inner, leaf).data, np.float32)

    @staticmethod
    def _merge_and_check(layer: Any, inner: Any) -> None:
        """PEFT's merge is not always its forward pass, and the forward pass is what was trained."""
        probe = probe_input(inner, torch.Generator().manual_seed(0))
        before, attached = inner(probe), layer(probe)
        layer.merge()
        allowed = _AGREEMENT * (attached - before).norm() + 1e-5 * attached.norm()
        if not (inner(probe) - attached).norm() <= allowed:
            raise ValueError("its merged layer does not compute what the attached one does")


def probe_input(module: Any, generator: torch.Generator) -> torch.Tensor:
    """A random input for a linear, convolutional or embedding layer."""
    shape = module.weight.shape
    if isinstance(module, torch.nn.Embedding):
        return torch.randint(shape[0], (1, 4 * _PROBE_ROWS), generator=generator)
    if len(shape) > 2:
        return torch.randn(2, module.in_channels, *(2 * k for k in shape[2:]), generator=generator)
    return torch.randn(
        1, _PROBE_ROWS, shape[0 if isinstance(module, Conv1D) else 1], generator=generator
    )


def _layer(parameter: Parameter, biased: bool) -> torch.nn.Module:
    first, second, *kernel = parameter.shape
    layer: Any
    with torch.device("meta"):
        if kernel:
            layer = _CONVOLUTIONS[len(parameter.shape)](second, first, tuple(kernel), bias=biased)
        elif parameter.kind == "embedding":
            layer = torch.nn.Embedding(first, second)
        elif parameter.kind == "transposed":
            layer = Conv1D(second, first)
        else:
            layer = torch.nn.Linear(second, first, bias=biased)
    for name, found in list(layer.named_parameters()):  # One zero, repeated: it takes no memory.
        setattr(layer, name, torch.nn.Parameter(torch.zeros(()).expand(found.shape), False))
    return layer  # type: ignore[no-any-return]


def _insert(root: torch.nn.Module, path: str, layer: torch.nn.Module) -> None:
    *parents, leaf = path.split(".")
    for name in parents:
        if name not in dict(root.named_children()):
            root.add_module(name, torch.nn.Module())
        root = root.get_submodule(name)
    root.add_module(leaf, layer)

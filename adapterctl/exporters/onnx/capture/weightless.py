"""Try the exporters on a model of which there is only a config. Slow to import."""

from copy import deepcopy

import numpy as np
import torch
import transformers

from adapterctl.checkpoints.architectures import quietly
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import Json
from adapterctl.errors import InputError
from adapterctl.exporters.onnx.capture import capturing, standins
from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.tracer import interfaces
from adapterctl.merging.steps import Step
from adapterctl.parallel import Workers


def obstacles(architecture: str, shallow: Json, whole: Json) -> list[str]:
    """Taking layers away breaks some models, and that must not be held against them."""
    config = shallow if _runs(architecture, shallow) else whole
    try:
        with Workers(1) as workers:
            capturing.capture(_source(architecture, config), "F32", workers)
    except InputError as error:
        return error.lines
    return []


def _runs(architecture: str, config: Json) -> bool:
    try:
        with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            model = standins.build(_source(architecture, config), "F32")
            for interface in interfaces.of(model, None).values():
                interface.call(interface.examples)
    except Exception:  # A model's own code can raise anything.
        return False
    return True


def _source(architecture: str, config: Json) -> Source:
    """Its weights have shapes and no values."""
    if config.get("pad_token_id") is None:  # A decoder's classifier gets one on export.
        config = config | {"pad_token_id": 0}
    kind, nothing = getattr(transformers, architecture), np.empty(0, np.uint8)
    with quietly(), torch.device("meta"):
        model = kind(kind.config_class.from_dict(deepcopy(config)))
    steps = {
        name: [Step(name, "F32", Tensor("F32", tuple(values.shape), nothing), None)]
        for name, values in model.named_parameters(remove_duplicate=False)
    }
    return Source(architecture, config, steps, None)

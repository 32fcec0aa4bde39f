"""How large an update is beside the weight that it goes into."""

import math
from dataclasses import replace

import numpy as np

from adapterctl.checkpoints.tensors import Tensor
from adapterctl.merging import stream
from adapterctl.merging.steps import Step


def relative_size(step: Step) -> float:
    """``|update| / |weight|``, from a merge in float32 that is written nowhere."""
    outcome = stream.run(
        replace(step, dtype="F32"), None, lambda _: None, undo=False, hash_source=False
    )
    squares = 0.0
    for chunk in step.source.chunks():
        values = Tensor(step.source.dtype, (-1,), chunk).values()
        squares += float(np.einsum("i,i", values, values))
    size = math.sqrt(outcome.retention.wanted / squares) if squares else 0.0
    return size if math.isfinite(size) else 0.0

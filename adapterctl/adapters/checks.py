"""Signs of a broken save, found in the adapter alone."""

import numpy as np

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.updates import Entry, Gain, LowRank, OnParameter, Shift
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.errors import count, some

IDLE = (
    "It changes nothing: every update is zero, and any saved tensors equal the base's. "
    "It was saved before the first step, or its tensors never got gradients."
)
_GATHER = (
    "DeepSpeed ZeRO-3 and FSDP save this when the parameters are not gathered first. Save again "
    "with stage3_gather_16bit_weights_on_model_save or a full state dict, or run zero_to_fp32.py."
)


def of_tensor(key: str, tensor: Tensor) -> str | None:
    if not tensor.is_numeric:
        return f"{key} has the type {tensor.dtype}, which is not a float type."
    values = tensor.values()
    # A NaN or an infinity anywhere shows in the extremes, which need no temporary array.
    if values.size and not (np.isfinite(values.min()) and np.isfinite(values.max())):
        return f"{key} holds NaN or infinity. Training diverged; use an earlier checkpoint."
    return None


def of_sizes(method: str, tensors: dict[str, Tensor]) -> list[str]:
    if not tensors:
        return [f"It holds no tensors. {_GATHER}"]
    pruned = method == "ADALORA"  # It may leave a module with rank 0, but with both dimensions.
    empty = [k for k, t in tensors.items() if not t.nbytes and not (pruned and len(t.shape) == 2)]
    return (
        [f"It has {count(len(empty), 'empty tensor')}: {some(empty)}. {_GATHER}"] if empty else []
    )


def of_effect(entries: list[Entry]) -> list[str]:
    return [IDLE] if entries and not any(map(changes_something, entries)) else []


def idle_factors(adapter: Adapter) -> str | None:
    factors = [entry for entry in adapter.entries if isinstance(entry.update, LowRank)]
    if factors and not any(map(changes_something, factors)):
        return f"Every LoRA update of {adapter.label} is zero. Only its saved modules count."
    return None


def changes_something(entry: Entry) -> bool:
    match update := entry.update:
        case LowRank():
            # DoRA's magnitudes start as the weights' own norms, and train when the factors do.
            return bool(update.scale and update.up.any() and update.down.any())
        case OnParameter():
            return bool(update.up.any() and update.down.any())
        case Gain():
            return bool((update.factors != 1).any())
        case Shift():
            return bool(update.values.any())
    return True

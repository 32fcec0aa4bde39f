"""Load a checkpoint in float32, in the class that an adapter was trained in."""

import math
from collections.abc import Sequence
from typing import Any

import psutil
import torch

from adapterctl.adapters.binding import Binding
from adapterctl.adapters.peft_layers import to_torch
from adapterctl.adapters.updates import Replacement
from adapterctl.checkpoints.architectures import model_class
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Role
from adapterctl.errors import InputError, size


def check_memory(checkpoint: Checkpoint) -> None:
    needed = 4 * sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    if needed > (available := psutil.virtual_memory().available):
        raise InputError(
            f"Running {checkpoint.label} in float32 takes {size(needed)} of memory, "
            f"and {size(available)} is free.",
            hint="--quick checks the digests without running it.",
        )


def load(
    checkpoint: Checkpoint,
    role: Role,
    trust_remote_code: bool,
    resized: dict[str, int] | None = None,
) -> tuple[Any, set[str]]:
    """The model, and the parameters that the checkpoint did not supply."""
    found = model_class(checkpoint, role, trust_remote_code)
    if found is None:
        own_code = "auto_map" in checkpoint.config and not trust_remote_code
        raise InputError(
            f"transformers does not know the architecture of {checkpoint.label}, so can't run it.",
            hint="Its own code runs with --trust-remote-code." if own_code else "Pass --quick.",
        )
    kind, config = found
    if rows := (resized or {}).get("vocabulary"):
        config.get_text_config().vocab_size = rows
    if labels := (resized or {}).get("labels"):
        config.num_labels = labels
    torch.manual_seed(0)  # Whatever is missing then starts the same in every model.
    model, report = kind.from_pretrained(
        checkpoint.folder,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    unfilled = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return model.eval().requires_grad_(False), unfilled


def complete(model: Any, unfilled: set[str], bindings: Sequence[Binding]) -> set[str]:
    """Give the base the new heads and resized tables that it can't run without.

    Returns the parameters that are still unfilled.
    """
    state = model.state_dict()
    filled = set()
    for bound in (bound for binding in bindings for bound in binding.bound):
        if isinstance(bound.update, Replacement) and bound.place.parameter in unfilled:
            state[bound.place.parameter].copy_(to_torch(bound.update.tensor))
            filled.add(state[bound.place.parameter].data_ptr())
    return {name for name in unfilled if name in state and state[name].data_ptr() not in filled}

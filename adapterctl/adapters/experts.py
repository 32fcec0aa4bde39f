"""Split LoRA on a fused parameter (PEFT's target_parameters) into one update for each expert."""

import re

import numpy as np

from adapterctl.adapters.updates import LowRank, OnParameter
from adapterctl.checkpoints.layout import Parameter
from adapterctl.documents import Json

_SETTLED = (0, 19, 1)  # Before 0.19, PEFT took every fused parameter for (experts, in, out).


def targeted(config: Json, parameter: str) -> bool:
    return any(f".{parameter}".endswith(f".{name}") for name in config["target_parameters"])


def split(update: OnParameter, name: str, parameter: Parameter, config: Json) -> list[LowRank]:
    """Raises ValueError, with the reason, when the factors do not fit the parameter."""
    experts = parameter.shape[0] if len(parameter.shape) == 3 else 1
    rank, scale = update.scaling.rank_of(name), update.scaling.scale_of(name)
    if len(update.down) != experts * rank:
        raise ValueError(
            f"has {len(update.down)} rows in lora_A, not {experts} experts x rank {rank}"
        )
    # An expert owns a block of A's rows, but every `experts`-th column of B.
    pairs = [
        (update.down[e * rank : (e + 1) * rank], update.up[:, e::experts]) for e in range(experts)
    ]
    if is_swapped(update, parameter, config):
        pairs = [(up.T, down.T) for down, up in pairs]
    return [LowRank(down, up, scale) for down, up in pairs]


def join(shares: list[LowRank]) -> LowRank:
    """The reverse of `split`, for shares of one rank and scale."""
    up = np.stack([share.up for share in shares], axis=2)  # (out, rank, experts)
    down = np.vstack([share.down for share in shares])
    return LowRank(down, up.reshape(len(up), -1), shares[0].scale)


def is_swapped(update: OnParameter, parameter: Parameter, config: Json) -> bool:
    """Whether the PEFT that trained it mistook the parameter's inputs for its outputs."""
    if len(parameter.shape) != 3:
        return False
    outputs, inputs = parameter.matrix_shape
    if outputs != inputs:
        return (len(update.up), update.down.shape[1]) == (inputs, outputs)
    version = tuple(map(int, re.findall(r"\d+", config.get("peft_version") or "0")[:3]))
    if (0, 19) <= version < _SETTLED:
        raise ValueError("is square, and PEFT 0.19.0 leaves its orientation in doubt")
    return version < _SETTLED and parameter.kind == "experts"


def likely_parameter(update: OnParameter, config: Json) -> str:
    """Without the base to say which it is: the first target that the module could hold."""
    names = (f"{update.module}.{name.rpartition('.')[2]}" for name in config["target_parameters"])
    return next((name for name in names if targeted(config, name)), update.module)

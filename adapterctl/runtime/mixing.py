"""Run a base and its plain LoRA adapters in one batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from adapterctl import nn
from adapterctl.adapters import initialisations
from adapterctl.adapters.binding import Binding
from adapterctl.adapters.updates import LowRank
from adapterctl.nn.mixed import Factors


def can_mix(binding: Binding) -> bool:
    """Whether it is only low-rank updates to linear layers that see every row's tokens."""
    return (
        bool(binding.bound)
        and not initialisations.alters_base(binding.adapter)
        and all(
            isinstance(bound.update, LowRank)
            and bound.update.magnitude is None
            and bound.place.is_whole
            and binding.parameter(bound.place.parameter).kind in ("linear", "transposed")
            and not {"experts", "gate", "router"} & set(bound.place.module.split("."))
            for bound in binding.bound
        )
    )


@contextmanager
def mixed(model: Any, bindings: Sequence[Binding]) -> Iterator[Callable[[list[int]], None]]:
    """Put the adapters on ``model`` for a while. Yields the function that gives rows their ids."""
    factors: dict[str, list[Factors | None]] = {}
    for number, binding in enumerate(bindings):
        for bound in binding.bound:
            update = bound.update
            assert isinstance(update, LowRank)
            found = (torch.tensor(update.down), torch.tensor(update.up), update.scale)
            factors.setdefault(bound.place.module, [None] * len(bindings))[number] = found
    layers = {
        path: nn.MultiLoRALinear(model.get_submodule(path), factors.pop(path))
        for path in list(factors)
    }

    def select(ids: list[int]) -> None:
        for layer in layers.values():
            layer.select(ids)

    for path, layer in layers.items():
        model.set_submodule(path, layer)
    try:
        yield select
    finally:
        for path, layer in layers.items():
            model.set_submodule(path, layer.base)

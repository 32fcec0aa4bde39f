"""The targets of ``export``, as ``inspect`` and ``verify`` see them."""

from collections.abc import Callable
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.api import export_onnx
from adapterctl.api.inquiry import Findings, Inquiry
from adapterctl.merging.bases import TrainedBase


@dataclass(frozen=True, slots=True)
class Target:
    # Why a sound adapter can't be exported. With no base, as far as the adapter alone shows.
    obstacles: Callable[[Adapter, TrainedBase | None], list[str]]
    # Compare an export with its adapters, attached to the base.
    check: Callable[[Inquiry], Findings]


TARGETS: dict[str, Target] = {
    "onnx": Target(export_onnx.obstacles_to, export_onnx.check),
}


def verdicts(adapter: Adapter, base: TrainedBase | None) -> dict[str, list[str]]:
    return {
        name: adapter.problems or target.obstacles(adapter, base)
        for name, target in TARGETS.items()
    }

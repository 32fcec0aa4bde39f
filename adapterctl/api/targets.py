"""The targets of ``export``, as ``inspect`` and ``verify`` see them."""

from collections.abc import Callable
from dataclasses import dataclass

from adapterctl.adapters import initialisations
from adapterctl.adapters.adapter import Adapter
from adapterctl.api import rereading
from adapterctl.api.inquiry import Findings, Inquiry
from adapterctl.api.preparing import Obstacles
from adapterctl.exporters import gguf, peft, plain
from adapterctl.exporters.vllm import rules, tokenizers
from adapterctl.merging.bases import TrainedBase
from adapterctl.merging.contributions import Ingredient


@dataclass(frozen=True, slots=True)
class Target:
    # Why a sound adapter can't be exported. With no base, as far as the adapter alone shows.
    obstacles: Callable[[Adapter, TrainedBase | None], list[str]]
    # Compare an export with its adapters, attached to the base.
    check: Callable[[Inquiry], Findings]


def _once_reduced(obstacles: Obstacles) -> Callable[[Adapter, TrainedBase | None], list[str]]:
    def find(adapter: Adapter, base: TrainedBase | None) -> list[str]:
        if base is None or plain.method_obstacles(adapter):
            return obstacles(adapter, None) or initialisations.problems(adapter, None)
        binding, problems = plain.reduced(base, Ingredient(adapter))
        return problems or obstacles(adapter, binding)

    return find


def _in_a_bundle(adapter: Adapter, base: TrainedBase | None) -> list[str]:
    found = _once_reduced(rules.obstacles)(adapter, base)
    if found or base is None:
        return found
    return rules.base_obstacles(adapter, base.route, tokenizers.difference(base.stored, adapter))


TARGETS: dict[str, Target] = {
    "vllm": Target(_in_a_bundle, rereading.check_vllm),
    "gguf": Target(_once_reduced(gguf.obstacles), rereading.check_gguf),
    "peft": Target(_once_reduced(peft.obstacles), rereading.check_peft),
}


def verdicts(adapter: Adapter, base: TrainedBase | None) -> dict[str, list[str]]:
    return {
        name: adapter.problems or target.obstacles(adapter, base)
        for name, target in TARGETS.items()
    }

"""The targets of ``export``, as ``inspect`` and ``verify`` see them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from adapterctl.adapters import initialisations
from adapterctl.adapters.adapter import Adapter
from adapterctl.api import export_onnx, rereading
from adapterctl.api.inquiry import Findings, Inquiry
from adapterctl.api.preparing import Obstacles
from adapterctl.errors import InputError
from adapterctl.exporters import gguf, peft, plain, tokenizers
from adapterctl.exporters.vllm import rules
from adapterctl.merging.bases import TrainedBase
from adapterctl.merging.contributions import Ingredient


@dataclass(frozen=True, slots=True)
class Target:
    # Why a sound adapter can't be exported. With no base, as far as the adapter alone shows.
    obstacles: Callable[[Adapter, TrainedBase | None], list[str]]
    # Compare an export with its adapters, attached to the base.
    check: Callable[[Inquiry], Findings]


def _once_reduced(obstacles: Obstacles, adapter: Adapter, base: TrainedBase | None) -> list[str]:
    if base is None or plain.method_obstacles(adapter):
        return obstacles(adapter, None) or initialisations.problems(adapter, None)
    binding, problems = plain.reduced(base, Ingredient(adapter))
    return problems or obstacles(adapter, binding)


def _for_vllm(adapter: Adapter, base: TrainedBase | None) -> list[str]:
    if (found := _once_reduced(rules.obstacles, adapter, base)) or base is None:
        return found
    return rules.base_obstacles(adapter, base.route, tokenizers.difference(base.stored, adapter))


def _for_gguf(adapter: Adapter, base: TrainedBase | None) -> list[str]:
    if (found := _once_reduced(gguf.obstacles, adapter, base)) or base is None:
        return found
    tokenizer = tokenizers.difference(base.stored, adapter)
    return gguf.base_obstacles(adapter, base.route.trained_on, tokenizer)


TARGETS: dict[str, Target] = {
    "vllm": Target(_for_vllm, rereading.check_vllm),
    "gguf": Target(_for_gguf, rereading.check_gguf),
    "peft": Target(partial(_once_reduced, peft.obstacles), rereading.check_peft),
    "onnx": Target(export_onnx.obstacles_to, export_onnx.check),
}


def verdicts(adapter: Adapter, base: TrainedBase | None) -> dict[str, list[str]]:
    def verdict(target: Target) -> list[str]:
        try:
            return adapter.problems or target.obstacles(adapter, base)
        except InputError as error:  # A damaged tokenizer, say.
            return error.lines

    return {name: verdict(target) for name, target in TARGETS.items()}

"""What can't go to ONNX, as far as headers and configs show. It imports nothing heavy."""

from collections.abc import Sequence
from importlib.util import find_spec

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.updates import Gain, LowRank, ThroughPeft
from adapterctl.errors import InputError, install_hint, some
from adapterctl.merging.bases import TrainedBase

_LIBRARIES = ("onnx", "onnx_ir", "onnxruntime", "onnxruntime_genai", "onnxscript")
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_OTHER_SENSES = ("vision_config", "audio_config")


def require_libraries() -> None:
    if missing := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise InputError(
            f"The ONNX export needs {some(missing, len(missing))}.",
            hint=install_hint("onnx"),
        )


def of_base(base: TrainedBase) -> list[str]:
    layout, config = base.layout, base.weights.config
    if layout.architecture is None:
        reason = f"transformers does not know the architecture {config.get('model_type')}"
    elif any(found.experts and "expert" in name for name, found in layout.parameters.items()):
        reason = f"{layout.architecture} is a mixture of experts"
    elif any(name.endswith(".A_log") for name in layout.parameters):
        reason = f"{layout.architecture} has state-space layers, with no KV cache"
    elif any(config.get(key) for key in _OTHER_SENSES):
        reason = f"{layout.architecture} joins text with images or sound"
    elif others := set(config.get("layer_types") or ()) - _ATTENTION:
        reason = f"{layout.architecture} has {some(sorted(others))} layers, with no KV cache"
    elif config.get("attention_type") == "block_sparse":  # A trace would keep the short texts' way.
        reason = f"{layout.architecture} attends in another way once a text is long"
    elif odd := [name for name, place in layout.places.items() if place.unsupported]:
        reason = f"{layout.architecture} rearranges {some(odd, 1)} on loading"
    else:
        return []
    return [f"{reason}, so it has no ONNX graph. `adapterctl merge` writes it as a checkpoint."]


def of_sharing(adapters: Sequence[Adapter], guessing_base: bool) -> list[str]:
    """Why they can't have one graph. ``guessing_base``: their records decide if it is quantised."""
    problems = [f"{a.label}: {found}" for a in adapters for found in _of_swapping(a)]
    if len(tasks := {a.role.task: a.label for a in adapters if a.role.task}) > 1:
        which = some(f"{label} is for {task}" for task, label in tasks.items())
        problems.append(f"One graph has one head, and {which}. Export each.")
    qlora = [a.label for a in adapters if a.training and a.training.scheme]
    if guessing_base and qlora and (silent := [a.label for a in adapters if not a.training]):
        problems.append(
            f"A quantised base is on record for {some(qlora)}, and none for {some(silent)}. "
            "Pass --trained-on if they shared it, or else export each."
        )
    return problems


def _of_swapping(adapter: Adapter) -> list[str]:
    updates = [entry.update for entry in adapter.entries]
    if any(isinstance(u, LowRank) and u.magnitude is not None for u in updates):
        method = "DoRA"
    elif any(isinstance(update, Gain | ThroughPeft) for update in updates):
        method = adapter.method
    else:
        return []
    return [f"{method} is no sum of low-rank factors. Export it merged, without --swappable."]

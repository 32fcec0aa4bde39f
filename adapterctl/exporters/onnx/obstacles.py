"""What can't go to ONNX, as far as headers and configs show. It imports nothing heavy."""

from collections.abc import Sequence
from importlib.util import find_spec

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import bind
from adapterctl.adapters.checks import changes_something
from adapterctl.adapters.updates import Gain, LowRank, ThroughPeft
from adapterctl.checkpoints.layout import Layout
from adapterctl.documents import Json
from adapterctl.errors import InputError, install_hint, some
from adapterctl.exporters.onnx import senses
from adapterctl.exporters.onnx.builder import coverage
from adapterctl.exporters.onnx.sources import experts_of
from adapterctl.exporters.onnx.weights.recipes import BLOCK_SIZE
from adapterctl.merging.bases import TrainedBase

_LIBRARIES = ("onnx", "onnx_ir", "onnxruntime", "onnxruntime_genai", "onnxscript")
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
    elif found := _of_architecture(layout, config):
        reason = f"{layout.architecture} {found}"
    else:
        return []
    return [f"{reason}, so it has no ONNX graph. `adapterctl merge` writes it as a checkpoint."]


def _of_architecture(layout: Layout, config: Json) -> str | None:
    architecture, text = str(layout.architecture), senses.language(config)
    is_joined = config.get("model_type") in senses.JOINED and coverage.generates(architecture)
    if any(config.get(key) for key in _OTHER_SENSES) and not is_joined:
        return "joins text with images or sound"
    if (gap := coverage.gap(architecture, text)) and (need := _need_of_builder(layout, text)):
        return f"{need}, which torch.onnx can't export, and {gap}"
    if config.get("attention_type") == "block_sparse":  # A trace would keep the short texts' way.
        return "attends in another way once a text is long"
    if odd := [
        name
        for name, place in layout.places.items()
        if place.unsupported and senses.is_exported(config, place.parameter)
    ]:
        return f"rearranges {some(odd, 1)} on loading"
    return None


def _need_of_builder(layout: Layout, text: Json) -> str | None:
    if experts_of(layout):
        return "is a mixture of experts"
    if any(name.endswith(".A_log") for name in layout.parameters):
        return "has state-space layers"
    if others := set(text.get("layer_types") or ()) - coverage.ATTENTION:
        return f"has {some(sorted(others))} layers"
    return None


def of_export(
    base: TrainedBase, adapters: Sequence[Adapter], swappable: bool = False, quantised: bool = False
) -> list[str]:
    """The base's obstacles, or else those of these adapters and options on it."""
    if problems := of_base(base):
        return problems
    config, experts = base.weights.config, experts_of(base.layout)
    for adapter in adapters:
        bound = [each for each in bind(adapter, base.layout).bound if changes_something(each.entry)]
        changed = list(dict.fromkeys(each.place.parameter for each in bound))
        if lost := [name for name in changed if not senses.is_exported(config, name)]:
            problems.append(
                f"{adapter.label} trains {some(lost)}, and the graph has only the language model. "
                "To do without that, export the folder that `adapterctl merge` writes."
            )
        if swappable and (fused := [name for name in changed if name in experts]):
            problems.append(
                f"{adapter.label} trains experts, such as {fused[0]}, and ONNX Runtime's take no "
                "factors. Export it merged, without --swappable."
            )
    if quantised and any(found.matrix_shape[1] % BLOCK_SIZE for found in experts.values()):
        problems.append(f"--quantize needs experts whose sizes are multiples of {BLOCK_SIZE}.")
    return problems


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

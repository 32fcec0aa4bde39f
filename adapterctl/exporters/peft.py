"""Restate an adapter as a PEFT folder that depends on none of PEFT's rarer settings.

Each scale is folded into B, every module has one rank, alpha equals that rank, and the names are
the model's own. A reader that ignores rsLoRA and the patterns then still gets it right.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from adapterctl.adapters import experts, folders, records
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding, Bound
from adapterctl.adapters.entries import BASE_LAYER
from adapterctl.adapters.keys import PEFT_PREFIX
from adapterctl.adapters.stacking import whole
from adapterctl.adapters.updates import LowRank, OnParameter, Replacement, Rows, Shift
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Parameter
from adapterctl.checkpoints.routers import routers
from adapterctl.checkpoints.tensors import Bytes, Float32Array, Tensor
from adapterctl.documents import Json, render
from adapterctl.errors import InputError, some
from adapterctl.exporters import plain
from adapterctl.outputs.staging import Content

WEIGHTS = folders.WEIGHTS[0]
_LAYOUT_VERSION = "0.22.0"  # Readers go by it to tell which way round experts' factors are.
_SAFE_SHIFT = 16  # Powers of two up to this leave bfloat16's exponents far from their limits.


@dataclass(slots=True)
class Clean:
    config: Json
    dtype: str  # Of its factors.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # For each tensor that is one of the adapter's times a number: that one's key, and the number.
    origins: dict[str, tuple[str, float]] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return int(self.config["r"])

    def files(self) -> dict[str, Content]:
        tensors = dict(sorted(self.tensors.items()))
        return {folders.CONFIG: render(self.config), WEIGHTS: records.safetensors(tensors)}


def obstacles(adapter: Adapter, binding: Binding | None) -> list[str]:
    if found := plain.method_obstacles(adapter):
        return found
    lost = some(
        bound.entry.module
        for bound in (binding.bound if binding else ())
        if not bound.place.is_whole
        if not (isinstance(bound.update, LowRank) and bound.update.magnitude is None)
    )
    reason = f"PEFT can load only plain LoRA on a part of a fused tensor: {lost}."
    return plain.with_way_out(adapter, [reason] * bool(lost))


def base_fields(base: Checkpoint) -> Json:
    """How a config names the base: by its Hub id and commit if it has them, or else by path."""
    if found := base.repository:
        return {"base_model_name_or_path": found.name, "revision": found.revision}
    return {"base_model_name_or_path": str(base.folder.absolute()), "revision": None}


def clean(binding: Binding, base: Json, *, padded: bool = True) -> Clean:
    """``binding`` holds updates of the original base. ``base`` is as `base_fields` gives it.

    Unless ``padded``, each layer keeps its own rank, and its own alpha to match.
    """
    adapter = binding.adapter
    modules, fused = _factors(binding)
    shares = [*modules.values(), *(share for found in fused.values() for share in found)]
    rank = max([1, *(share.rank for share in shares)])
    config = {
        "peft_type": "LORA",
        "peft_version": _LAYOUT_VERSION,
        **base,
        **{name: adapter.config.get(name) for name in ("task_type", "auto_mapping")},
        "inference_mode": True,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": _selection(binding, list(modules)),
        "bias": "none",
    }
    ranks = {name: rank if padded else max(update.rank, 1) for name, update in modules.items()}
    widest = max([1, *(share.rank for found in fused.values() for share in found)])
    ranks |= dict.fromkeys(fused, rank if padded else widest)
    if own := {
        n if n in fused else n.removesuffix(".weight"): r for n, r in ranks.items() if r < rank
    }:
        config |= {"rank_pattern": own, "alpha_pattern": own}
    result = Clean(config, _dtype(adapter, shares))
    with np.errstate(over="ignore"):  # `_put` refuses the result.
        for name, update in modules.items():
            _put_module(result, binding, name, update, ranks[name])
        for name, found in fused.items():
            joined = experts.join([share.folded(ranks[name]) for share in found])
            _put_factors(result, _wrapper(binding, name, list(fused)), joined.down, joined.up)
        if fused:
            config["target_parameters"] = sorted(fused)
        _put_others(result, binding, set(modules))
    return result


def encode(values: Float32Array, dtype: str) -> Bytes:
    """The bytes of values that ``dtype`` holds exactly."""
    flat = np.ascontiguousarray(values).reshape(-1)
    if dtype == "BF16":
        return np.ascontiguousarray(flat.view("<u2")[1::2]).view(np.uint8)
    return flat.astype("<f2" if dtype == "F16" else "<f4", copy=False).view(np.uint8)


def _dtype(adapter: Adapter, updates: list[LowRank]) -> str:
    """The stored type where folding rounds nothing in it, and float32 everywhere else."""
    if not all(update.keys for update in updates):
        return "F32"
    stored = {adapter.tensors[key].dtype for update in updates for key in update.keys or ()}
    scales = {math.frexp(abs(update.scale)) for update in updates}
    if stored == {"BF16"} and all(m == 0.5 and abs(e) <= _SAFE_SHIFT for m, e in scales):
        return "BF16"
    return "F16" if stored == {"F16"} and scales == {math.frexp(1)} else "F32"


def _factors(binding: Binding) -> tuple[dict[str, LowRank], dict[str, list[LowRank]]]:
    """The update of each layer's weight; and of each bare parameter, an expert at a time."""
    parameters = binding.layout.parameters
    found: dict[str, list[Bound]] = defaultdict(list)
    for bound in binding.bound:
        if isinstance(bound.update, LowRank):
            found[bound.place.parameter].append(bound)
    modules, fused, routing = {}, {}, routers(binding.layout)
    for name, bounds in found.items():
        first, parameter = bounds[0], parameters.get(name)
        if parameter and (
            parameter.experts or name in routing or isinstance(first.entry.update, OnParameter)
        ):
            each = range(parameter.experts) or [None]
            fused[name] = [
                whole([b for b in bounds if b.place.expert == e], parameter) for e in each
            ]
        elif parameter and not first.place.is_whole:
            modules[name] = whole(bounds, parameter)
        else:
            assert isinstance(first.update, LowRank)
            modules[name] = first.update
    return modules, fused


def _wrapper(binding: Binding, name: str, targeted: list[str]) -> str:
    """PEFT nests a wrapper for each of a module's targeted parameters, the last one outermost."""
    module = name.rpartition(".")[0]
    own = {other for other in targeted if other.rpartition(".")[0] == module}
    order = [other for other in binding.layout.parameters if other in own]
    return module + BASE_LAYER * (len(order) - 1 - order.index(name))


def _selection(binding: Binding, weights: list[str]) -> list[str]:
    """The modules' last names, which most readers expect, unless those would select others."""
    modules = {name.removesuffix(".weight") for name in weights}
    leaves = {module.rpartition(".")[2] for module in modules}
    others = {name.rpartition(".")[0] for name in binding.layout.parameters} - modules
    clash = any(leaves.intersection(other.split(".")) for other in others)
    return sorted(modules if clash else leaves)


def _put_module(result: Clean, binding: Binding, name: str, update: LowRank, rank: int) -> None:
    module, folded = name.removesuffix(".weight"), update.folded(rank)
    down, up = folded.down, folded.up
    parameter = binding.layout.parameters.get(name, Parameter((), "linear"))
    if parameter.kind == "convolution":
        down = down.reshape(len(down), *parameter.shape[1:])
        up = up.reshape(*up.shape, *[1] * (len(parameter.shape) - 2))
    declared = parameter.kind == "unknown" and binding.adapter.config.get("fan_in_fan_out")
    if parameter.kind == "transposed" or declared:
        result.config["fan_in_fan_out"] = True
    written = _put_factors(result, module, down, up, update.on_embedding)
    if update.keys and update.rank == rank:
        result.origins |= zip(
            written, zip(update.keys, (1, update.scale), strict=True), strict=True
        )
    if update.magnitude is not None:
        result.config["use_dora"] = True
        shape = (1, -1, *up.shape[2:]) if up.ndim > 2 else (-1,)
        _put(result, f"{module}.lora_magnitude_vector", update.magnitude.reshape(shape))


def _put_factors(
    result: Clean, module: str, down: Float32Array, up: Float32Array, on_embedding: bool = False
) -> list[str]:
    form = "{}.lora_embedding_{}" if on_embedding else "{}.lora_{}.weight"
    pairs = (("A", down), ("B", up))
    return [_put(result, form.format(module, side), v, result.dtype) for side, v in pairs]


def _put(result: Clean, key: str, values: Float32Array, dtype: str = "F32") -> str:
    if not np.isfinite(values).all():
        raise InputError(f"{key} overflows float32 once its scale is folded in.")
    result.tensors[PEFT_PREFIX + key] = Tensor(dtype, values.shape, encode(values, dtype))
    return PEFT_PREFIX + key


def _put_others(result: Clean, binding: Binding, adapted: set[str]) -> None:
    config = result.config
    wrappers = {name.removesuffix(".weight"): BASE_LAYER for name in adapted}
    for bound in binding.bound:
        module = bound.place.module
        if isinstance(update := bound.update, Shift):
            config["lora_bias"] = True
            _put(result, f"{module}.lora_B.bias", update.values * np.float32(update.scale))
        elif isinstance(update, Rows):
            config.setdefault("trainable_token_indices", {})[module] = list(update.indices)
            _put(result, f"{module}.token_adapter.trainable_tokens_delta", update.values)
            wrappers[module] = f".token_adapter{BASE_LAYER}"
    saved = []
    for bound in binding.bound:
        if isinstance(update := bound.update, Replacement):
            module, _, leaf = bound.place.parameter.rpartition(".")
            key = f"{module}{wrappers.get(module, '')}.{leaf}"
            result.tensors[PEFT_PREFIX + key] = update.tensor
            if update.own_copy:
                saved.append(plain.saved_module(binding.adapter, bound))
            elif leaf == "bias":
                config["bias"] = "all"
    if saved:
        config["modules_to_save"] = sorted(set(saved))

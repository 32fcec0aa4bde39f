"""Judge a merged model against its adapter attached to the base. See docs/verify.md."""

import gc
from dataclasses import dataclass
from typing import Any

import torch

from adapterctl.adapters.updates import Replacement
from adapterctl.checkpoints.bitsandbytes import packed_weights
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.errors import count, some
from adapterctl.runtime import loading, noise
from adapterctl.runtime.attaching import attach
from adapterctl.runtime.loading import Reference
from adapterctl.runtime.probes import Probes, Response

_STRENGTH_MARGIN = 0.25  # Half-way to a half-strength merge.
_WHOLE_NOISE_FACTOR, _MODULE_NOISE_FACTOR = 3.0, 2.0
_FLOAT32_NOISE = 2e-5  # Relative to the signal: two orders of summing the same products.
_EFFECT_SLACK = 1e-3


@dataclass(frozen=True, slots=True)
class Parity:
    strength: float | None
    distance: float | None
    floor: float | None
    modules: int
    problems: list[str]


def measure(reference: Reference, output: Checkpoint, unbiased: bool) -> Parity:
    bindings = [attachment.binding for attachment in reference.attachments]
    layout = reference.layout
    with loading.running(reference):
        model, unused = loading.load_base(reference)
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        probes = Probes(model, reference.base, bindings)
        before = probes.run(model)
        attach(model, reference.attachments)
        attached = probes.run(model)
        del model
        gc.collect()

        model, unfilled = loading.load(output, reference)
        wrong = {name for name, t in model.state_dict().items() if t.shape != shapes.get(name)}
        # A bare body may lack a pooler that nothing uses. A new head may lack nothing.
        new_head = layout.has_head and layout.architecture not in _classes(reference.base)
        excused = set() if new_head else unused
        if lacking := sorted((unfilled | wrong) - excused):
            return Parity(None, None, None, 0, [f"It loads without the right {some(lacking)}."])
        if layout.has_head and layout.architecture not in _classes(output):
            problem = f"Its config's architectures lack {layout.architecture}."
            return Parity(None, None, None, 0, [problem])
        merged = probes.run(model)
        effects = {path: attached.modules[path] - before.modules[path] for path in before.modules}
        _add_noise(model, reference, output, effects, unbiased)
        jittered = probes.run(model)
    bound = (
        b for binding in bindings for b in binding.bound if not isinstance(b.update, Replacement)
    )
    return _judge(before, attached, merged, jittered, {b.place.module for b in bound})


def _classes(checkpoint: Checkpoint) -> list[str]:
    return list(checkpoint.config.get("architectures") or ())


def _add_noise(
    model: Any,
    reference: Reference,
    output: Checkpoint,
    effects: dict[str, torch.Tensor],
    unbiased: bool,
) -> None:
    layout, base = reference.layout, reference.base
    rounded = {b.place.parameter for found in reference.attachments for b in found.binding.bound}
    packed = packed_weights(output)
    if output.dtype != base.dtype and not packed:  # Then every weight was rounded.
        rounded = set(layout.parameters)
    for name, matrix in packed.items():
        place = layout.place(f"{name}.weight") or layout.place(
            f"{name.removeprefix(layout.prefix)}.weight"
        )
        on_levels = matrix.scheme == reference.scheme
        if place and (place.module in effects or not on_levels):
            effect = effects[place.module] if on_levels else None
            noise.jitter_codes(model.get_submodule(place.module), matrix.scheme, effect)
    noise.jitter_floats(model, rounded, loading.torch_dtype(output), unbiased)


def _norm(values: torch.Tensor) -> float:
    return float(values.double().norm())


def _allowed(
    before: torch.Tensor,
    attached: torch.Tensor,
    jitter: torch.Tensor,
    factor: float,
    lost: float = 0,
) -> float:
    effect = _norm(attached - before)
    return (
        factor * _norm(jitter) + _FLOAT32_NOISE * _norm(attached) + (_EFFECT_SLACK + lost) * effect
    )


def _judge(
    before: Response, attached: Response, merged: Response, jittered: Response, trained: set[str]
) -> Parity:
    problems = []
    strength = _strength(
        before, attached, merged, trained & before.modules.keys() or set(before.modules)
    )
    shortfall = abs(1 - strength) if strength is not None else 0
    if not shortfall <= _STRENGTH_MARGIN:
        problems.append(
            f"Its modules show {strength:.0%} of the adapter's effect. {_cause(strength)}"
        )
    astray = [
        path
        for path, found in merged.modules.items()
        if not _norm(found - attached.modules[path])
        <= _allowed(
            before.modules[path],
            attached.modules[path],
            jittered.modules[path] - found,
            _MODULE_NOISE_FACTOR,
        )
    ]
    if astray:
        problems.append(
            f"{count(len(astray), 'module')} differ from the attached adapter by more than "
            f"rounding explains: {some(astray)}."
        )
    scales = [1 / (_norm(part) or 1) for part in attached.whole]
    b, a, m, j = (
        torch.cat([part * scale for part, scale in zip(response.whole, scales, strict=True)])
        for response in (before, attached, merged, jittered)
    )
    # Nearest rounding also loses a share of the update itself, which random noise understates.
    allowed = _allowed(
        b, a, j - m, _WHOLE_NOISE_FACTOR, 2 * min(shortfall, _STRENGTH_MARGIN) * (not problems)
    )
    gap, effect = _norm(m - a), _norm(a - b)
    if not gap <= allowed:
        problems.append(
            "Its outputs are further from the attached adapter's than rounding explains."
        )
    distance, floor = (gap / effect, allowed / effect) if effect else (None, None)
    return Parity(strength, distance, floor, len(merged.modules), problems)


def _strength(
    before: Response, attached: Response, merged: Response, paths: set[str]
) -> float | None:
    """The share of the adapter's effect on these modules that the merged model shows."""
    along = wanted = 0.0
    for path in sorted(paths):
        effect = (attached.modules[path] - before.modules[path]).double()
        along += float((merged.modules[path] - before.modules[path]).double() @ effect)
        wanted += float(effect @ effect)
    return along / wanted if wanted else None


def _cause(strength: float | None) -> str:
    if strength is not None and strength > 1:
        return "It was merged twice, or with too large a scale."
    if strength is not None and abs(strength) < _STRENGTH_MARGIN / 5:
        return "The merge did nothing, or rounding erased it."
    return "The scale was too small, or rounding lost the rest."

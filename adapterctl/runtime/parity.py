"""Judge a merged model against its adapter attached to the base. See docs/verify.md."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from adapterctl.adapters.binding import shared_role
from adapterctl.adapters.updates import Replacement
from adapterctl.checkpoints.architectures import quietly
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.tensors import FLOAT_NAMES
from adapterctl.errors import AdapterctlError, InputError, count, some
from adapterctl.runtime import loading
from adapterctl.runtime.attaching import Attachment, attach
from adapterctl.runtime.probes import Probes, Response

_STRENGTH_MARGIN = 0.25  # Half-way to a half-strength merge.
_WHOLE_NOISE_FACTOR, _MODULE_NOISE_FACTOR = 3.0, 2.0
_FLOAT32_NOISE = 2e-5  # Relative to the signal: two orders of summing the same products.
_EFFECT_SLACK = 1e-3
_JITTER_ELEMENTS = 1 << 22


@dataclass(frozen=True, slots=True)
class Parity:
    strength: float | None
    distance: float | None
    floor: float | None
    modules: int
    problems: list[str]


def measure(
    base: Checkpoint,
    attachments: Sequence[Attachment],
    output: Checkpoint,
    unbiased: bool,
    trust_remote_code: bool,
) -> Parity:
    loading.check_memory(base)
    try:
        with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            return _measure(base, attachments, output, unbiased, trust_remote_code)
    except (AdapterctlError, MemoryError):
        raise
    except Exception as error:  # A model's own forward pass can raise anything.
        raise InputError(
            f"transformers could not run {output.label} or its base.",
            [f"{type(error).__name__}: {error}"],
            "--quick checks the digests without running them.",
        ) from error


def _measure(
    base: Checkpoint,
    attachments: Sequence[Attachment],
    output: Checkpoint,
    unbiased: bool,
    trust: bool,
) -> Parity:
    bindings = [attachment.binding for attachment in attachments]
    role = shared_role([binding.adapter for binding in bindings])
    resized = {counted: n for binding in bindings for counted, n in binding.resized.items()}
    model, unfilled = loading.load(base, role, trust, resized)
    unused = loading.complete(model, unfilled, bindings)
    probes = Probes(model, base, bindings)
    before = probes.run(model)
    attach(model, attachments)
    attached = probes.run(model)
    shapes = {name: bindings[0].parameter(name).shape for name in bindings[0].layout.parameters}
    del model
    gc.collect()

    model, unfilled = loading.load(output, role, trust)
    wrong = {
        n for n, t in model.state_dict().items() if resized and t.shape != shapes.get(n, t.shape)
    }
    if lacking := sorted((unfilled | wrong) - unused):
        return Parity(None, None, None, 0, [f"It loads without the right {some(lacking)}."])
    merged = probes.run(model)
    bound = [bound for binding in bindings for bound in binding.bound]
    # Changing the type rounds every weight; otherwise only the updated ones were rounded.
    rounded = {b.place.parameter for b in bound} if output.dtype == base.dtype else set(shapes)
    _jitter(model, rounded, output.dtype, unbiased)
    trained = {
        b.place.parameter.rpartition(".")[0] for b in bound if not isinstance(b.update, Replacement)
    }
    return _judge(before, attached, merged, probes.run(model), trained)


def _jitter(model: Any, names: set[str], dtype: str, unbiased: bool) -> None:
    """Move the weights at random, by as much as rounding to ``dtype`` does."""
    kind = torch.finfo(getattr(torch, FLOAT_NAMES[dtype]))
    spread = 2**0.5 if unbiased else 1.0  # Unbiased rounding has twice the variance.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in names:
            for values in parameter.data.view(-1).split(_JITTER_ELEMENTS):
                binade = (
                    (values.view(torch.int32) & 0x7F800000)
                    .view(torch.float32)
                    .clamp_(min=kind.tiny)
                )
                values.addcmul_(torch.rand_like(values).sub_(0.5), binade, value=kind.eps * spread)


def _norm(values: torch.Tensor) -> float:
    return float(values.double().norm())


def _allowed(
    before: torch.Tensor,
    attached: torch.Tensor,
    noise: torch.Tensor,
    factor: float,
    lost: float = 0,
) -> float:
    effect = _norm(attached - before)
    return (
        factor * _norm(noise) + _FLOAT32_NOISE * _norm(attached) + (_EFFECT_SLACK + lost) * effect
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

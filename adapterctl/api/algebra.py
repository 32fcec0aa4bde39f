"""The ``combine``, ``resize`` and ``extract`` verbs."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

from adapterctl import hub
from adapterctl.adapters import summary
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import leader_of
from adapterctl.adapters.keys import as_saved
from adapterctl.adapters.provenance import Training
from adapterctl.adapters.updates import OnParameter
from adapterctl.algebra import extraction, summing, unbound
from adapterctl.algebra.fits import Budget, Outcome
from adapterctl.algebra.pruning import Pruning
from adapterctl.api import inputs, tokenizing
from adapterctl.api.deriving import Derived as Derived
from adapterctl.api.deriving import Product, Request, as_lora, deriving, publish
from adapterctl.api.operands import OperandPreparer, Operands, best_informed
from adapterctl.checkpoints.bitsandbytes import CONFIG_KEY
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.checkpoints.layout import Role
from adapterctl.checkpoints.tensors import FLOAT_NAMES
from adapterctl.documents import Json
from adapterctl.errors import InputError, RefusedError
from adapterctl.exporters import peft
from adapterctl.parallel import Progress

if TYPE_CHECKING:
    from adapterctl.api.choices import ModelOptions

_NOTABLE_NOISE = 0.001


def combine(
    adapters: Location | Sequence[Location],
    output: Location,
    *,
    weights: Sequence[float] | None = None,
    method: Literal["exact", "ties", "dare"] = "exact",
    rank: int | None = None,
    energy: float | None = None,
    density: float | None = None,
    seed: int | None = None,
    tokenizer_from: int | None = None,
    register: str | None = None,
    force: bool = False,
    trust_remote_code: bool = False,
    threads: int | None = None,
    **options: Unpack[ModelOptions],
) -> Derived:
    """Write the weighted sum of adapters as one LoRA. ``rank`` or ``energy`` compresses it."""
    budget = None if rank is None and energy is None else Budget(rank, energy)
    pruning, given = Pruning.of(method, density, seed), inputs.as_list(adapters)
    with deriving("combine", output, force, register, threads) as request:
        preparer = OperandPreparer(request.workers, trust_remote_code, **options)
        return _sum(request, preparer, given, weights, budget, pruning, tokenizer_from)


def resize(
    adapter: Location,
    output: Location,
    *,
    rank: int | None = None,
    energy: float | None = None,
    register: str | None = None,
    force: bool = False,
    trust_remote_code: bool = False,
    threads: int | None = None,
    **options: Unpack[ModelOptions],
) -> Derived:
    """Write the plain LoRA of a lower ``rank`` that is nearest to an adapter.

    With ``energy``, each module gets the lowest rank that keeps that share of its squared norm.
    """
    budget = Budget(rank, energy)
    with deriving("resize", output, force, register, threads) as request:
        preparer = OperandPreparer(request.workers, trust_remote_code, **options)
        return _sum(request, preparer, [adapter], None, budget, None, None)


def extract(
    model: Location,
    output: Location,
    *,
    base: Location,
    rank: int | None = None,
    energy: float | None = None,
    register: str | None = None,
    force: bool = False,
    allow_base_mismatch: bool = False,
    trust_remote_code: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Derived:
    """Write the LoRA that takes ``base`` nearest to ``model``, a full fine-tune of it."""
    budget = Budget(rank, energy)
    with deriving("extract", output, force, register, threads, progress) as request:
        tuned, original = _unquantised(model), _unquantised(base)
        request.check(paths := [*tuned.paths, *original.paths])
        notes = _config_changes(tuned, original, allow_base_mismatch)
        config = extraction.role_fields(tuned)
        role = Role(config["task_type"], (config["auto_mapping"] or {}).get("base_model_class"))
        layouts = extraction.layouts(tuned, original, role, trust_remote_code)
        texts, has_new_tokens = tokenizing.of_model(tuned, original)
        found = extraction.extract(
            tuned, original, layouts, has_new_tokens, budget, request.workers
        )
        found.notes += notes + _noise(found, tuned) + extraction.resized(*layouts)
        clean = as_lora(found, layouts[0], config, peft.base_fields(original))
        settings = {"model": fingerprint_of(tuned, request.workers)} | asdict(budget)
        tuned.check_unchanged()
        labels = tuned.config if tuned.config.get("id2label") and role.task != "CAUSAL_LM" else {}
        product = Product(clean, found, settings, paths, original, texts, labels)
        product.training = Training(None, "extract")
        return publish(request, product)


def _sum(
    request: Request,
    preparer: OperandPreparer,
    given: list[Location],
    weights: Sequence[float] | None,
    budget: Budget | None,
    pruning: Pruning | None,
    tokenizer_from: int | None,
) -> Derived:
    ingredients = preparer.read(given, weights)
    adapters, weights = [i.adapter for i in ingredients], [i.weight for i in ingredients]
    initial = ingredients[0].initial
    paths = [path for a in (*adapters, initial) if a for path in a.paths]
    # The result needs its base, even where making it does not.
    request.check(paths + [Path(a.base) for a in adapters if a.base and Path(a.base).is_dir()])
    texts = tokenizing.of_sum(adapters, tokenizer_from)
    pruning = None if weights == [1] else pruning  # One adapter has nothing to interfere with.
    is_itself = weights == [1] and not (budget or initial)
    if not is_itself:
        _require_low_rank(adapters, budget, pruning)
    need = None if is_itself else unbound.needs_base(adapters, weights)
    if request.register and any(a.version and not a.config.get("revision") for a in adapters):
        need = need or "Its folder may have changed since its parents were added"
    operands = preparer.bind(ingredients, need)
    paths += operands.base.paths if operands.base else []
    if is_itself:
        outcome, clean = Outcome(), _itself(adapters[0], operands)
    else:
        outcome = summing.add_up(
            operands.contributions,
            operands.layout,
            operands.stored,
            budget,
            pruning,
            request.workers,
        )
        clean = _as_lora(outcome, operands, adapters)
    outcome.notes += operands.notes
    settings = {"weights": weights} | (asdict(budget) if budget else {})
    settings |= asdict(pruning) if pruning else {}
    settings |= {"initial": initial.digest} if initial else {}
    labels = leader_of(adapters).model_config
    product = Product(clean, outcome, settings, paths, operands.base, texts, labels)
    product.training, product.allow_base_mismatch = operands.training, preparer.allow_base_mismatch
    product.parents = dict(zip(adapters, given, strict=True))
    return publish(request, product)


def _require_low_rank(
    adapters: list[Adapter], budget: Budget | None, pruning: Pruning | None
) -> None:
    others = [adapter for adapter in adapters if not unbound.is_lora(adapter)]
    if others and (pruning or not budget):
        first = f"`adapterctl resize {shlex.quote(others[0].label)} -o plain --rank 64`"
        raise RefusedError(
            "Only low-rank updates " + ("can be pruned." if pruning else "have an exact sum."),
            [f"{adapter.label} is {summary.kind_of(adapter)}." for adapter in others],
            f"Make it plain LoRA first, with {first}."
            if pruning
            else "Pass --rank for the nearest LoRA, or use `adapterctl merge` for the exact model.",
        )


def _base_fields(operands: Operands, adapters: list[Adapter]) -> Json:
    if operands.base:
        return peft.base_fields(operands.base)
    config = best_informed(adapters).config
    return {name: config.get(name) for name in ("base_model_name_or_path", "revision")}


def _itself(adapter: Adapter, operands: Operands) -> peft.Clean:
    """Its own tensors and settings, unless its names need repair."""
    base, binding = _base_fields(operands, [adapter]), operands.contributions[0].binding
    if operands.base and unbound.is_misnamed(adapter, operands.layout):
        if obstacles := peft.obstacles(adapter, binding):
            raise RefusedError(f"Can't repair the tensors' names in {adapter.label}.", obstacles)
        return peft.clean(binding, base, padded=False)
    tensors = {as_saved(key): tensor for key, tensor in adapter.tensors.items()}
    return peft.Clean(adapter.config | base, "F32", tensors)


def _as_lora(outcome: Outcome, operands: Operands, adapters: list[Adapter]) -> peft.Clean:
    saved = [name for adapter in adapters for name in adapter.config.get("modules_to_save") or ()]
    config = leader_of(adapters).config | {"modules_to_save": saved}
    bound = [bound for by in operands.contributions for bound in by.binding.bound]
    bare = {b.place.parameter for b in bound if isinstance(b.entry.update, OnParameter)}
    clean = as_lora(outcome, operands.layout, config, _base_fields(operands, adapters), bare)
    if operands.base is None:
        modules = [place.module for place in outcome.fits]
        clean.config["target_modules"] = unbound.target_modules(adapters, modules)
    return clean


def _unquantised(location: Location) -> Checkpoint:
    found = open_checkpoint(location)
    if found.config.get(CONFIG_KEY):
        raise InputError(
            f"{found.label} is quantised, which would drown the update in rounding.",
            hint="Give its 16-bit original.",
        )
    return replace(found, repository=found.repository or hub.snapshot_of(found.folder.resolve()))


def _config_changes(model: Checkpoint, base: Checkpoint, allowed: bool) -> list[str]:
    from adapterctl.registry.bases import conflicts

    found = [f"Its {change}." for change in conflicts(base.config, model.config)]
    if found and not allowed:
        raise RefusedError(
            f"{model.label} has other settings than {base.label}, and no adapter can hold those.",
            found,
            "To take the weights' difference alone, pass --allow-base-mismatch.",
        )
    return found


def _noise(outcome: Outcome, model: Checkpoint) -> list[str]:
    share = outcome.noise
    note = (
        f"About {share:.1%} of the energy is the model's rounding to {FLOAT_NAMES[model.dtype]}, "
        "which only a very high rank can hold, and which is better lost."
    )
    return [note] if share > _NOTABLE_NOISE else []

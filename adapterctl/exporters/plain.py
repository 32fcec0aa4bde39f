"""Reduce an adapter to what it really changes, and say what plain LoRA can't hold."""

import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from adapterctl.adapters import checks, initialisations, keys, methods, settings
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding, Bound
from adapterctl.adapters.entries import is_saved_module
from adapterctl.adapters.updates import Entry, LowRank, OnParameter, Replacement, Rows, Shift
from adapterctl.errors import count, some
from adapterctl.merging import contributions
from adapterctl.merging.bases import TrainedBase
from adapterctl.merging.contributions import Ingredient

LOW_RANK_METHODS = ("LORA", "ADALORA")


def reduced(base: TrainedBase, ingredient: Ingredient) -> tuple[Binding, list[str]]:
    """Its binding less the saved tensors that equal the base's, and why it does not fit, if so."""
    binding, problems = contributions.check(base, ingredient)
    saved = [(b, b.update) for b in binding.bound if isinstance(b.update, Replacement)]
    if problems or not saved:
        return binding, problems
    stored = contributions.stored_at(base.weights, binding.layout)

    def is_changed(bound: Bound, update: Replacement) -> bool:
        return bound.place not in stored or not update.tensor.equals(stored[bound.place])

    # PEFT loads a saved module whole, so one changed tensor keeps the others.
    changed = {saved_module(binding.adapter, bound) for bound, u in saved if is_changed(bound, u)}
    idle = {b.place for b, _ in saved if saved_module(binding.adapter, b) not in changed}
    if not idle:
        return binding, []
    kept = [b for b in binding.bound if not (isinstance(b.update, Replacement) and b.place in idle)]
    note = f"Left out {count(len(idle), 'saved tensor')} that the base has already."
    binding = replace(binding, bound=kept, repairs=[*binding.repairs, note])
    return binding, checks.of_effect([bound.entry for bound in kept]) if kept else [checks.IDLE]


def saved_module(adapter: Adapter, bound: Bound) -> str:
    """The outermost of its modules_to_save that holds a tensor, or else the tensor itself."""
    name = bound.place.parameter
    outer = (m for m in keys.prefixes(name)[::-1] if is_saved_module(adapter.config, f"{m}."))
    renamed = isinstance(bound.update, Replacement) and bound.update.own_copy
    return next(outer, bound.place.module if renamed else name)


def method_obstacles(adapter: Adapter) -> list[str]:
    """Why it is no low-rank update of the base's weights, whatever the base."""
    if not settings.changes_only_weights(adapter.config):
        run = f"`adapterctl run {shlex.quote(adapter.label)} --prompt TEXT` generates with it."
        return [" ".join([*adapter.obstacles, run])]
    if adapter.method not in LOW_RANK_METHODS:
        return with_way_out(adapter, [f"{adapter.method} is not LoRA."])
    return adapter.obstacles


def beyond_factors(adapter: Adapter, binding: Binding | None) -> list[str]:
    """What it has besides two factors for each module, which is all that servers take."""
    entries: Iterable[Entry] = [b.entry for b in binding.bound] if binding else adapter.entries
    found = defaultdict(list)
    for entry in entries:
        if what := _extra(entry, binding is not None):
            found[what].append(entry.module)
    return [f"It has {what}: {some(dict.fromkeys(modules))}." for what, modules in found.items()]


def _extra(entry: Entry, is_compared: bool) -> str | None:
    match entry.update:
        case LowRank(magnitude=None) | OnParameter():
            return None
        case LowRank():
            return "DoRA's magnitudes"
        case Rows():
            return "trained token embeddings"
        case Replacement() if not is_compared:
            return "saved tensors, which pass only if --base shows them to equal the base's"
        case update if isinstance(update, Shift) or entry.target.endswith(".bias"):
            return "trained biases"
    return "saved weights that differ from the base's"


def rank_of(adapter: Adapter, binding: Binding | None) -> int:
    """The rank that its widest module will have, once it is converted."""
    updates = [b.update for b in binding.bound] if binding else [e.update for e in adapter.entries]
    rank = max((update.rank for update in updates if isinstance(update, LowRank)), default=0)
    return rank * (1 + initialisations.alters_base(adapter))


def with_way_out(adapter: Adapter, reasons: list[str]) -> list[str]:
    """One obstacle that gives all the reasons, and the command that works in spite of them."""
    label = shlex.quote(adapter.label)
    way = f"Run `adapterctl merge {label} -o merged`, and serve that."
    if adapter.config.get("use_dora") or adapter.method in ("IA3", *methods.THROUGH_PEFT):
        way += f" Or `adapterctl resize {label} -o lora --rank 64` gives the nearest plain LoRA."
    return [" ".join([*reasons, way])] if reasons else []

"""Do without the base, where the adapters' own names and shapes say all that a sum needs."""

import re
from collections.abc import Sequence

from adapterctl.adapters import initialisations
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding, Bound
from adapterctl.adapters.updates import Entry, LowRank, OnParameter, Replacement, Rows, Shift
from adapterctl.checkpoints.layout import Layout, Parameter, Place

_BLOCK = re.compile(r"(.*?)\.\d+\.")
_ADDED = (Replacement, Shift)
_NARROWING = ("layers_to_transform", "exclude_modules")


def needs_base(adapters: list[Adapter], weights: Sequence[float]) -> str | None:
    """Why their sum depends on the base, if it does."""
    for adapter in adapters:
        if not is_lora(adapter) or initialisations.alters_base(adapter):
            return f"What {adapter.label} changes depends on the base's weights"
        if adapter.config.get("target_parameters") or any(
            ".experts." in entry.target for entry in adapter.entries
        ):
            return f"Only the base can say how the experts of {adapter.label} are laid out"
        if list(weights) != [1] and _modules([adapter], Replacement, Rows):
            return f"What {adapter.label} saved whole counts as its difference from the base"
    if _modules(adapters, Shift) not in (set(), _modules(adapters, LowRank)):
        return "Only some of the modules have a trained bias, which is added to the base's"
    roots = {
        frozenset(found[1] for e in adapter.entries if (found := _BLOCK.match(e.target)))
        for adapter in adapters
    }
    return "The adapters name the model's layers differently" if len(roots) > 1 else None


def is_misnamed(adapter: Adapter, layout: Layout) -> bool:
    """Whether the model calls one of its modules otherwise. PEFT would skip that in silence."""
    modules = {Place(name).module for name in layout.parameters}

    def is_known(entry: Entry) -> bool:
        if isinstance(entry.update, OnParameter):
            return entry.update.module in modules
        place = layout.place(entry.target)
        return place is not None and (place.parameter == entry.target or not place.is_whole)

    # A new head, or LoRA's own bias, may have no place in the base.
    return not all(is_known(e) for e in adapter.entries if not isinstance(e.update, _ADDED))


def is_lora(adapter: Adapter) -> bool:
    """Whether each of its updates is a product of two factors, or else is saved whole."""
    return adapter.method in ("LORA", "ADALORA", "TRAINABLE_TOKENS") and not adapter.config.get(
        "use_dora"
    )


def _modules(adapters: list[Adapter], *kinds: type) -> set[str]:
    return {e.module for a in adapters for e in a.entries if isinstance(e.update, kinds)}


def bind(adapter: Adapter) -> Binding:
    """Take its word for the model's names and shapes."""
    entries = sorted(adapter.entries, key=lambda entry: isinstance(entry.update, LowRank))
    parameters = {entry.target: _parameter(adapter, entry) for entry in entries}
    bound = [Bound(entry, Place(entry.target), entry.update) for entry in adapter.entries]
    return Binding(adapter, Layout(None, parameters, {}), bound)


def _parameter(adapter: Adapter, entry: Entry) -> Parameter:
    if not isinstance(update := entry.update, LowRank):
        return Parameter(update.values.shape if isinstance(update, Shift) else (), "other")
    outputs, inputs = len(update.up), update.down.shape[1]
    if update.on_embedding:
        return Parameter((inputs, outputs), "embedding")
    saved = adapter.tensors[update.keys[0]].shape[1:] if update.keys else (inputs,)
    return Parameter((outputs, *saved), "convolution" if len(saved) > 1 else "unknown")


def target_modules(adapters: list[Adapter], modules: list[str]) -> list[str]:
    """The adapters' own short names, where those alone chose the modules; or else full names."""
    named: set[str] = set()
    for config in (adapter.config for adapter in adapters):
        targets = config.get("target_modules")
        if not isinstance(targets, list) or any(
            config.get(n) not in (None, []) for n in _NARROWING
        ):
            return sorted(modules)
        named.update(targets)
    ends = tuple(f".{name}" for name in named)
    return sorted(named if all(f".{module}".endswith(ends) for module in modules) else modules)

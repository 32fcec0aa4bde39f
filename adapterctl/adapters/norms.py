"""The size of each module's update, from the adapter's factors alone."""

import math

import numpy as np

from adapterctl.adapters import experts, initialisations
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.updates import Entry, LowRank, OnParameter
from adapterctl.checkpoints.layout import Parameter


def update_norms(adapter: Adapter) -> dict[str, float | None]:
    """By module, the Frobenius norm of ``scale * B A``; None where only the base could tell."""
    return {module: norm_of(shares) for module, shares in factors_of(adapter).items()}


def norm_of(shares: list[LowRank]) -> float | None:
    with np.errstate(all="ignore"):  # A broken adapter is described too.
        norm = math.hypot(*(share.norm() for share in shares))
    return norm if shares and math.isfinite(norm) else None


def factors_of(adapter: Adapter) -> dict[str, list[LowRank]]:
    """Every module that it changes, with its factors: a pair for each expert, or one, or none."""
    found: dict[str, list[LowRank]] = {}
    for entry in adapter.entries:
        found.setdefault(entry.module or entry.target, []).extend(shares_of(adapter, entry))
    return found


def shares_of(adapter: Adapter, entry: Entry) -> list[LowRank]:
    update = entry.update
    if isinstance(update, LowRank) and update.on_embedding:
        return [update]
    if initialisations.alters_base(adapter):  # Its factors hold a part of the base too.
        return []
    if isinstance(update, OnParameter):
        return _by_expert(adapter, update)
    return [update] if isinstance(update, LowRank) else []


def _by_expert(adapter: Adapter, update: OnParameter) -> list[LowRank]:
    """None where the module's parameters differ in rank or scale: the key does not say which."""
    config, scaling = adapter.config, update.scaling
    names = [f"{update.module}.{name.rpartition('.')[2]}" for name in config["target_parameters"]]
    names = [name for name in names if experts.targeted(config, name)]
    if len({(scaling.rank_of(name), scaling.scale_of(name)) for name in names}) != 1:
        return []
    number, rest = divmod(len(update.down), scaling.rank_of(names[0]))
    # As transposed experts, so that each pair stays the way round that it was saved.
    stack = Parameter((number, update.down.shape[1], len(update.up)), "transposed experts")
    return [] if rest else experts.split(update, names[0], stack, {})

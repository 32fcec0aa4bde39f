"""Whether adapters share a base, and how training loaded it. No weights are downloaded."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.provenance import Training
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.errors import InputError, RefusedError, UsageError
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.parallel import Workers
from adapterctl.registry import addresses, references

if TYPE_CHECKING:
    from adapterctl.registry.bases import Pin


def same_base(adapters: Sequence[Adapter], workers: Workers) -> bool | None:
    """Of those that record one. None when their names differ, and one of them can't be found."""
    named = [adapter for adapter in adapters if adapter.version or adapter.base]
    distinct = {adapter.version or (adapter.base,): adapter for adapter in named}
    if len(distinct) < 2:
        return True
    from adapterctl.api.pinning import from_folder

    pins = [_pin(adapter, workers) for adapter in distinct.values()]
    known = [pin for pin in pins if pin]
    for other in known[1:]:
        pair = from_folder(known[0], other, workers), from_folder(other, known[0], workers)
        if pair[0].key != pair[1].key and not pair[0].is_same_as(pair[1]):
            return False
    return len(known) == len(pins) or len({adapter.base for adapter in named}) == 1 or None


def _pin(adapter: Adapter, workers: Workers) -> "Pin | None":
    from adapterctl.api import pinning, stored

    if adapter.version:
        return stored.look_up([references.parse(adapter.version)])[0].draft.pin
    with suppress(InputError):
        known = stored.find_pin if addresses.in_use() else lambda key: None
        return pinning.pin_base(str(adapter.base), known, workers)[0]
    return None


def require_one_base(adapters: Sequence[Adapter], is_given: bool, workers: Workers) -> None:
    """``is_given`` says that the user named the base, which settles what can't be looked up."""
    same = same_base(adapters, workers)
    if same or (same is None and is_given):
        return
    raise RefusedError(
        f"The adapters {'record' if same is None else 'were trained on'} different bases.",
        [f"{adapter.label}: {adapter.base}" for adapter in adapters if adapter.base],
        "If those are one model, give it as --base."
        if same is None
        else "To go on all the same, pass --base and --allow-base-mismatch.",
    )


def training(adapters: Sequence[Adapter], flags: Quantisation) -> Training | None:
    """The quantisation that their sum is for: what they record, unless the user says otherwise."""
    for adapter in adapters:
        if adapter.training and flags.trained_on is None:
            adapter.training.require_certain(adapter.label)
    known = {adapter.training.scheme: adapter.training for adapter in adapters if adapter.training}
    if flags.trained_on is None and len(known) > 1:
        raise RefusedError(
            "The adapters were trained on different weights: the base was quantised differently.",
            [f"{a.label}: {a.training.scheme or 'none'}" for a in adapters if a.training],
            "Say which the result is for, with --trained-on.",
        )
    recorded = next(iter(known.values()), None)
    scheme = recorded.scheme if recorded else None
    if flags.has_format and (flags.trained_on or (scheme and scheme.kind)) in (None, "none"):
        raise UsageError("--block-size and --double-quant go with --trained-on nf4 or fp4.")
    if flags.trained_on == "none":
        return Training(None, "--trained-on")
    if flags.trained_on or flags.has_format:
        return Training(flags.applied_to(scheme or Scheme(), flags.trained_on), "--trained-on")
    return recorded

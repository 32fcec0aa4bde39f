"""Turn a verb's arguments into adapters and bases."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from adapterctl.adapters.adapter import Adapter
from adapterctl.api import sources
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.errors import InputError, RefusedError, UsageError, count, some
from adapterctl.merging.contributions import Ingredient
from adapterctl.outputs.receipts import RECEIPT, AdapterRecord, read_receipt
from adapterctl.parallel import Workers
from adapterctl.paths import expanded

Value = TypeVar("Value")


def as_list(locations: Location | Sequence[Location] | None) -> list[Location]:
    if locations is None:
        return []
    return [locations] if isinstance(locations, str | os.PathLike) else list(locations)


def open_inputs(
    references: list[Location],
    weights: Sequence[float] | None,
    initial: Location | None,
    base: Location | None,
    ignored: Collection[str],
    workers: Workers,
    allow_base_mismatch: bool = False,
    foresee: Callable[[list[Adapter]], None] | None = None,
) -> tuple[list[Ingredient], Checkpoint]:
    """Open everything, and raise one error for all that can't be.

    ``foresee`` sees sound adapters before their base is opened, which may be a long download.
    """
    check_counts(references, weights, initial)
    failures: list[InputError] = []

    def attempt(action: Callable[[Location], Value], location: Location | None) -> Value | None:
        try:
            return None if location is None else action(location)
        except InputError as error:
            failures.append(error)
            return None

    found = [
        attempt(lambda r: sources.read(r, workers, ignored), r) for r in (*references, initial)
    ]
    adapters = [adapter for adapter in found[:-1] if adapter]
    named = named_bases(adapters)
    faults = [f"{a.label}: {fault}" for a in adapters for fault in (*a.obstacles, *a.problems)]
    if foresee and not (failures or faults):
        foresee(adapters)
    # A broken adapter is worth no download, but a base that is at hand may have more to add.
    is_folder = base is not None and _is_folder(base)
    checkpoint = attempt(open_checkpoint, base) if is_folder or not (failures or faults) else None
    if len(failures) == 1 and not faults:
        raise failures[0]
    at_hand = checkpoint or (base is None and len(named) == 1 and _is_folder(named[0]))
    if failures or (faults and not at_hand):
        lines = [line for failure in failures for line in failure.lines]
        raise InputError(f"Can't use {some(map(str, references))}.", lines + faults)
    weights = weights_for(adapters, weights)
    checkpoint = checkpoint or recorded_base(adapters, workers)
    mismatches = [sources.check_base(a, checkpoint, allow_base_mismatch, workers) for a in adapters]
    each = zip(adapters, weights, mismatches, strict=True)
    return [Ingredient(a, weight, found[-1], note) for a, weight, note in each], checkpoint


def _is_folder(location: Location) -> bool:
    return os.path.isdir(expanded(location))  # noqa: PTH112 (pathlib's raises on a long name)


def weights_for(adapters: list[Adapter], weights: Sequence[float] | None) -> list[float]:
    """Each adapter's weight. With none given, the same tensors twice over are taken for a slip."""
    if weights is not None:
        return [float(weight) for weight in weights]
    if len({adapter.fingerprint for adapter in adapters}) < len(adapters):
        raise UsageError(
            "The same adapter is given twice.", hint="To strengthen it, use --weights."
        )
    return [1.0] * len(adapters)


def check_counts(
    references: list[Location], weights: Sequence[float] | None, initial: Location | None
) -> None:
    if not references:
        raise UsageError("Give at least one adapter.")
    if initial is not None and len(references) > 1:
        raise UsageError("--initial-adapter goes with one adapter at a time.")
    if weights is None:
        return
    if len(weights) != len(references):
        raise UsageError(
            f"Got {count(len(weights), 'weight')} for {count(len(references), 'adapter')}."
        )
    if not all(math.isfinite(weight) and weight for weight in weights):
        raise UsageError("Each weight must be a finite number other than 0.")


def named_bases(adapters: list[Adapter]) -> list[str]:
    return list(dict.fromkeys(adapter.base for adapter in adapters if adapter.base))


def recorded_base(adapters: list[Adapter], workers: Workers) -> Checkpoint:
    if all(adapter.version for adapter in adapters):
        return sources.registered_base(adapters[0], workers)
    if len(named := named_bases(adapters)) != 1:
        reason = f"records different bases: {some(named)}" if named else "records no base"
        raise InputError(
            f"{some(a.label for a in adapters)} {reason}.", hint="Give one with --base."
        )
    try:
        return open_checkpoint(named[0])
    except InputError as error:
        raise InputError(
            f"Can't open {named[0]}, the base that {adapters[0].label} records.",
            error.lines,
            "Give its folder or Hub id with --base.",
        ) from error


def held_by(base: Checkpoint) -> list[AdapterRecord]:
    """The adapters that were merged into it."""
    receipt = read_receipt(base.folder)
    return [*receipt.inherited, *receipt.adapters] if receipt else []


def refuse_repeat(base: Checkpoint, held: list[AdapterRecord], adapter: Adapter) -> None:
    if any(record.fingerprint == adapter.fingerprint for record in held):
        raise RefusedError(
            f"{base.label} already holds {adapter.label}, says {base.folder / RECEIPT}.",
            hint=f"It would count twice. `adapterctl unmerge {base.label} -o base` "
            "gives back the model without it.",
        )

"""Turn a verb's arguments into adapters and bases."""

import contextlib
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from adapterctl import cache
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.reading import read_adapter
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.errors import InputError, UsageError, count, some
from adapterctl.merging.contributions import Ingredient
from adapterctl.parallel import Workers

Value = TypeVar("Value")


@contextlib.contextmanager
def io_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise InputError(f"{where}{error.strerror or error}.") from error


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
) -> tuple[list[Ingredient], Checkpoint]:
    """Open everything, and raise one error for all that can't be."""
    _check_counts(references, weights, initial)
    failures: list[InputError] = []

    def attempt(action: Callable[[Location], Value], location: Location | None) -> Value | None:
        try:
            return None if location is None else action(location)
        except InputError as error:
            failures.append(error)
            return None

    found = [
        attempt(lambda r: read_adapter(r, workers, ignored), r) for r in (*references, initial)
    ]
    adapters = [adapter for adapter in found[:-1] if adapter]
    checkpoint = attempt(open_checkpoint, base)
    named = list(dict.fromkeys(adapter.base for adapter in adapters if adapter.base))
    faults = [f"{a.label}: {fault}" for a in adapters for fault in (*a.obstacles, *a.problems)]
    if len(failures) == 1 and not faults:
        raise failures[0]
    # A broken adapter is worth no download, but a base that is at hand may have more to add.
    at_hand = checkpoint or (len(named) == 1 and Path(named[0]).is_dir())
    if failures or (faults and not at_hand):
        lines = [line for failure in failures for line in failure.lines]
        raise InputError(f"Can't use {some(map(str, references))}.", lines + faults)
    if weights is None and len({adapter.fingerprint for adapter in adapters}) < len(adapters):
        raise UsageError(
            "The same adapter is given twice.", hint="To strengthen it, use --weights."
        )
    shares = weights or [1.0] * len(adapters)
    ingredients = [
        Ingredient(a, float(w), found[-1]) for a, w in zip(adapters, shares, strict=True)
    ]
    return ingredients, checkpoint or _recorded_base(adapters, named)


def _check_counts(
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


def _recorded_base(adapters: list[Adapter], named: list[str]) -> Checkpoint:
    if len(named) != 1:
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


def remember_place(digest: str, path: Path) -> None:
    """Receipts hold no paths, so where a base or adapter was last seen is kept on this machine."""
    cache.put("places", digest, str(path.absolute()))


def last_place(digest: str) -> Path | None:
    known = cache.get("places", digest)
    return Path(known) if known and Path(known).exists() else None

"""Read an adapter from a folder, the Hub or the registry. Only the last opens a database."""

import os
from collections.abc import Collection, Iterable
from dataclasses import asdict
from pathlib import Path

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.reading import read_adapter
from adapterctl.checkpoints.checkpoint import Checkpoint, Location
from adapterctl.errors import InputError, UsageError
from adapterctl.outputs.receipts import Receipt
from adapterctl.parallel import Workers
from adapterctl.registry import addresses, references
from adapterctl.registry.references import Reference


def in_registry(location: Location) -> Reference | None:
    """What ``location`` means in the registry, or None when it is a path or on the Hub."""
    reference = references.match(location) if isinstance(location, str) else None
    if reference is None:
        return None
    is_path = os.path.lexists(location)
    if not addresses.in_use():
        if is_path:
            return None
        raise InputError(f"There is no adapter at {location}, and no registry to look in yet.")
    from adapterctl.api import stored

    try:
        is_name = stored.has_name(reference.name)
    except InputError as error:
        hint = f"If you mean the folder, write ./{location}." if is_path else error.hint
        raise InputError(error.summary, error.problems, hint) from error
    if is_path and is_name:
        raise UsageError(
            f"{location} is ambiguous: it is both a folder here and a name in the registry.",
            hint=f"Write ./{location} for the folder, or {reference.name}:NUMBER for a version.",
        )
    return None if is_path else reference


def read(location: Location, workers: Workers, ignored: Collection[str] = ()) -> Adapter:
    if (reference := in_registry(location)) is None:
        return read_adapter(location, workers, ignored)
    from adapterctl.api import stored

    return stored.read(reference, workers, ignored)


def with_digest(digest: str, workers: Workers) -> Adapter | None:
    if not addresses.in_use():
        return None
    from adapterctl.api import stored

    found = stored.with_digest(digest)
    return stored.read(found[0], workers) if found else None


def registered_base(adapter: Adapter, workers: Workers) -> Checkpoint:
    from adapterctl.api import matching

    return matching.find_base(references.parse(str(adapter.version)), workers)


def check_base(adapter: Adapter, base: Checkpoint, allowed: bool, workers: Workers) -> str | None:
    """Refuse a base that is not a version's own. If that is ``allowed``, say how it differs."""
    if adapter.version is None:
        return None
    from adapterctl.api import matching

    return matching.check(references.parse(adapter.version), base, allowed, workers)


def record_export(versions: Iterable[str | None], folder: Path, receipt: Receipt) -> list[str]:
    """Attach an output's receipt to the versions in it. Returns notes on what could not be."""
    found = [references.parse(version) for version in versions if version]
    if not found:
        return []
    from adapterctl.api import stored

    return stored.record_export(found, receipt.command, str(folder.absolute()), asdict(receipt))

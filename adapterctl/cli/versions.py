"""How the registry's values read on a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import adapterctl
from adapterctl.cli.frame import table
from adapterctl.errors import some


def pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def facts(version: adapterctl.Details) -> list[str]:
    quantised = version.quantization
    rows = {
        "digest": version.digest,
        "base": str(version.base),
        "base fingerprint": version.base.fingerprint or "filled in at its first use",
        "trained on": pairs(quantised) if quantised else version.trained_on,
        "method": version.method,
        "task": version.task,
        "rank": version.rank,
        "alpha": version.alpha and f"{version.alpha:g}",
        "targets": some(version.targets, 12),
        "parameters": f"{version.parameters:,}",
        "added": f"{version.time} by {version.author}",
        "pulled from": version.origin,
        "parents": ", ".join(p.reference or p.digest[:12] for p in version.parents),
        "aliases": ", ".join(version.aliases),
        "tags": pairs(version.tags),
        "files": ", ".join(file.name for file in version.files),
    }
    return table([(name, str(value)) for name, value in rows.items() if value])


def added(result: adapterctl.Added) -> Iterator[str]:
    yield f"Added {result.reference}." if result.is_new else f"It is {result.reference} already."
    yield from facts(result)
    yield from result.remarks


def moved(move: adapterctl.Move) -> Iterator[str]:
    alias, before = f"{move.name}@{move.alias}", f"{move.name}:{move.previous}"
    if move.version is None:
        yield f"Dropped {alias}, which was {before}."
    elif move.version == move.previous:
        yield f"{alias} is {before} already."
    else:
        yield f"{alias} is now {move.name}:{move.version}." + f" It was {before}." * bool(
            move.previous
        )

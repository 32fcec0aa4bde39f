"""Receipts hold no paths, so where a base or an adapter was last seen is kept on this machine."""

from collections.abc import Mapping
from pathlib import Path

from adapterctl import cache


def remember(digest: str, path: Path) -> None:
    cache.put("places", digest, str(path.absolute()))


def last(digest: str) -> Path | None:
    known = cache.get("places", digest)
    return Path(known) if known and Path(known).exists() else None


def remember_all(output: str, paths: Mapping[str, Path]) -> None:
    """Where an output's adapters were, by digest. One entry holds them all, however many."""
    if paths:
        cache.put("places", [output], {key: str(path.absolute()) for key, path in paths.items()})


def last_of_all(output: str) -> dict[str, Path]:
    return {key: Path(path) for key, path in (cache.get("places", [output]) or {}).items()}

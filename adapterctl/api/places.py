"""Receipts hold no paths, so where a base or an adapter was last seen is kept on this machine."""

from pathlib import Path

from adapterctl import cache


def remember(digest: str, path: Path) -> None:
    cache.put("places", digest, str(path.absolute()))


def last(digest: str) -> Path | None:
    known = cache.get("places", digest)
    return Path(known) if known and Path(known).exists() else None

"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """As in a shell, ``~nobody`` stays a plain name. pathlib's own method raises on it."""
    return Path(os.path.expanduser(path))  # noqa: PTH111

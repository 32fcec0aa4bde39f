"""Which database a command uses. Nothing here imports SQLAlchemy, which takes a while."""

import os
from contextvars import ContextVar
from pathlib import Path

from adapterctl.errors import UsageError
from adapterctl.paths import expanded

chosen: ContextVar[str | None] = ContextVar("database", default=None)
"""The address of the `Registry` whose ``with`` block is running."""


def _shared() -> str | None:
    given = os.environ.get("ADAPTERCTL_DB")
    if given and "://" not in given and not (given.startswith("~") or Path(given).is_absolute()):
        # It would mean another registry in each folder. It is not repeated, as it may be a secret.
        raise UsageError("ADAPTERCTL_DB must be a URL, or the absolute path of an SQLite file.")
    return chosen.get() or given


def _own_file() -> Path:
    home = os.environ.get("ADAPTERCTL_HOME")
    if not home:
        import platformdirs

        home = platformdirs.user_data_dir("adapterctl")
    return expanded(home) / "registry.db"


def current() -> str:
    """A database's URL, or the path of an SQLite file."""
    return _shared() or str(_own_file())


def in_use() -> bool:
    """Whether there is a registry to look in. Looking must not create one."""
    return bool(_shared()) or _own_file().exists()

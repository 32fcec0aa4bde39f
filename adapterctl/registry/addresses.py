"""Which database a command uses. Nothing here imports SQLAlchemy, which takes a while."""

import os
from contextvars import ContextVar
from pathlib import Path

chosen: ContextVar[str | None] = ContextVar("database", default=None)
"""The address of the `Registry` whose ``with`` block is running."""


def _shared() -> str | None:
    return chosen.get() or os.environ.get("ADAPTERCTL_DB")


def _own_file() -> Path:
    home = os.environ.get("ADAPTERCTL_HOME")
    if not home:
        import platformdirs

        home = platformdirs.user_data_dir("adapterctl")
    return Path(home, "registry.db").expanduser()


def current() -> str:
    """A database's URL, or the path of an SQLite file."""
    return _shared() or str(_own_file())


def in_use() -> bool:
    """Whether there is a registry to look in. Looking must not create one."""
    return bool(_shared()) or _own_file().exists()

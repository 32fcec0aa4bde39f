"""Which database a command uses. Nothing here imports SQLAlchemy, which takes a while."""

import os
import re
from contextvars import ContextVar
from pathlib import Path

from adapterctl.errors import UsageError
from adapterctl.paths import expanded
from adapterctl.registry.references import check_text

FILE = "registry.db"

chosen: ContextVar[str | None] = ContextVar("database", default=None)
"""The address of the `Registry` whose ``with`` block is running."""


def check(address: str, what: str) -> None:
    """A URL that lost a slash would be taken for a path, and the team's data would stay here."""
    check_text(address, what)
    if re.match(r"\s*[A-Za-z][\w+]+:(?!//)[/\\]|\s+[\w+]+://", address):
        raise UsageError(f"{what} is neither a path nor a URL.", hint="Start a URL with SCHEME://.")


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
    return expanded(home) / FILE


def current() -> str:
    """A database's URL, or the path of an SQLite file."""
    return _shared() or str(_own_file())


def in_use() -> bool:
    """Whether there is a registry to look in. Looking must not create one."""
    return bool(_shared()) or _own_file().exists()

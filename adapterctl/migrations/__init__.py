"""The registry's schema, a revision at a time. Alembic loads only when there is work for it."""

from pathlib import Path

import sqlalchemy as sa

VERSION_TABLE = "adapterctl_revision"

_FOLDER = Path(__file__).parent

REVISIONS = sorted(path.name[:4] for path in _FOLDER.glob("versions/[0-9]*.py"))
HEAD = REVISIONS[-1]


def revision_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()


def upgrade(connection: sa.Connection, revision: str = HEAD) -> None:
    """Upgrade inside the caller's transaction, so that it happens wholly or not at all."""
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    command.upgrade(settings, revision)

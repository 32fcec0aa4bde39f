"""The append-only record of every change."""

from collections.abc import Collection

from sqlalchemy import Connection, or_, select

from adapterctl.registry import rows
from adapterctl.registry.rows import VersionRow
from adapterctl.registry.tables import EVENTS
from adapterctl.registry.values import Event

_EVERY = select(*EVENTS.c["name", "number", "action", "details", "author", "time"])


def record(
    connection: Connection, about: VersionRow | str | None, action: str, **details: object
) -> None:
    """``about`` is a version, a name, or None for the whole registry."""
    name, number = (about.name, about.number) if isinstance(about, VersionRow) else (about, None)
    rows.add(connection, EVENTS, name=name, number=number, action=action, details=details)


def read(connection: Connection, name: str | None, limit: int | None) -> list[Event]:
    """The newest ``limit`` events, oldest first. A name's include those that concern every name."""
    query = _EVERY.order_by(EVENTS.c.id.desc()).limit(limit)
    if name is not None:
        query = query.where(or_(EVENTS.c.name == name, EVENTS.c.name.is_(None)))
    return rows.read(connection, Event, query)[::-1]


def of_names(connection: Connection, names: Collection[str]) -> list[Event]:
    """Their own events, oldest first."""
    query = _EVERY.where(EVENTS.c.name.in_(names)).order_by(EVENTS.c.id)
    return rows.read(connection, Event, query)

"""The append-only record of every change."""

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from adapterctl.registry.tables import EventRow, VersionRow
from adapterctl.registry.values import Event


def record(
    session: Session, about: VersionRow | str | None, action: str, **details: object
) -> None:
    """``about`` is a version, a name, or None for the whole registry."""
    name, number = (about.name, about.number) if isinstance(about, VersionRow) else (about, None)
    session.add(EventRow(name=name, number=number, action=action, details=details))


def read(session: Session, name: str | None, limit: int | None) -> list[Event]:
    """The newest ``limit`` events, oldest first. A name's include those that concern every name."""
    query = select(EventRow).order_by(EventRow.id.desc()).limit(limit)
    if name is not None:
        query = query.where(or_(EventRow.name == name, EventRow.name.is_(None)))
    return [
        Event(row.name, row.number, row.action, row.details, row.author, row.time)
        for row in reversed(session.scalars(query).all())
    ]

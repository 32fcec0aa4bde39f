"""Move aliases. Each keeps a stack of its earlier holders, so rollbacks only ever go back."""

from sqlalchemy import Connection, Row, select

from adapterctl.errors import RefusedError
from adapterctl.registry import history, rows, versions
from adapterctl.registry.references import Reference
from adapterctl.registry.rows import VersionRow
from adapterctl.registry.tables import ALIASES, EARLIER_HOLDERS, VERSIONS
from adapterctl.registry.values import Move


def holder(connection: Connection, name: str, alias: str) -> VersionRow | None:
    return versions.find(connection, Reference(name, alias=alias))


def promote(connection: Connection, row: VersionRow, alias: str, **evidence: object) -> Move:
    before = holder(connection, row.name, alias)
    previous = before.number if before else None
    if previous != row.number:
        if before:
            rows.add(connection, EARLIER_HOLDERS, name=row.name, alias=alias, version_id=before.id)
        rows.put(connection, ALIASES, name=row.name, alias=alias, version_id=row.id)
        history.record(connection, row, "promote", alias=alias, previous=previous, **evidence)
    return Move(row.name, alias, row.number, previous)


def roll_back(connection: Connection, name: str, alias: str) -> Move:
    before = versions.resolve(connection, Reference(name, alias=alias))
    target = _rollback_target(connection, name, alias, before.id)
    if target is None:
        raise RefusedError(f"{name}@{alias} has no holder before {before.label} to go back to.")
    (row,) = rows.versions(connection, VERSIONS.c.id == target.version_id)
    rows.put(connection, ALIASES, name=name, alias=alias, version_id=row.id)
    taken = EARLIER_HOLDERS.delete().filter_by(name=name, alias=alias)
    connection.execute(taken.where(EARLIER_HOLDERS.c.id >= target.id))
    history.record(connection, row, "rollback", alias=alias, previous=before.number)
    return Move(name, alias, row.number, before.number)


def remove(connection: Connection, name: str, alias: str, **evidence: object) -> Move:
    before = versions.resolve(connection, Reference(name, alias=alias))
    for table in (ALIASES, EARLIER_HOLDERS):
        connection.execute(table.delete().filter_by(name=name, alias=alias))
    history.record(connection, before, "unalias", alias=alias, **evidence)
    return Move(name, alias, None, before.number)


def require_unneeded(connection: Connection, row: VersionRow) -> None:
    reasons = []
    held = select(*ALIASES.c["alias", "version_id"]).filter_by(name=row.name).order_by("alias")
    for alias, holder_id in connection.execute(held).all():
        target = _rollback_target(connection, row.name, alias, holder_id)
        if holder_id == row.id:
            reasons.append(f"It holds {row.name}@{alias}.")
        elif target and target.version_id == row.id:
            reasons.append(f"{row.name}@{alias} would roll back to it.")
    if reasons:
        raise RefusedError(
            f"{row.label} is still needed.",
            reasons,
            "Promote other versions first, or drop an alias with `adapterctl unalias NAME@ALIAS`.",
        )


def _rollback_target(
    connection: Connection, name: str, alias: str, holder_id: int
) -> Row[int, int] | None:
    # The holder may be on top of its own stack, if what lay between them was removed.
    return connection.execute(
        select(EARLIER_HOLDERS.c.id, EARLIER_HOLDERS.c.version_id)
        .filter_by(name=name, alias=alias)
        .where(EARLIER_HOLDERS.c.version_id != holder_id)
        .order_by(EARLIER_HOLDERS.c.id.desc())
        .limit(1)
    ).first()

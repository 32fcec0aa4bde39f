"""Move aliases. Each keeps a stack of its earlier holders, so rollbacks only ever go back."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from adapterctl.errors import RefusedError
from adapterctl.registry import history, versions
from adapterctl.registry.references import Reference
from adapterctl.registry.tables import AliasRow, EarlierHolderRow, VersionRow
from adapterctl.registry.values import Move


def holder(session: Session, name: str, alias: str) -> VersionRow | None:
    row = session.get(AliasRow, (name, alias))
    return session.get(VersionRow, row.version_id) if row else None


def promote(session: Session, row: VersionRow, alias: str, **evidence: object) -> Move:
    before = holder(session, row.name, alias)
    previous = before.number if before else None
    if before is not row:
        if before:
            session.add(EarlierHolderRow(name=row.name, alias=alias, version_id=before.id))
        session.merge(AliasRow(name=row.name, alias=alias, version_id=row.id))
        history.record(session, row, "promote", alias=alias, previous=previous, **evidence)
    return Move(row.name, alias, row.number, previous)


def roll_back(session: Session, name: str, alias: str) -> Move:
    before = versions.resolve(session, Reference(name, alias=alias))
    current = session.get_one(AliasRow, (name, alias))
    target = _rollback_target(session, current)
    if target is None:
        raise RefusedError(f"{name}@{alias} has no holder before {before.label} to go back to.")
    row = session.get_one(VersionRow, target.version_id)
    current.version_id = row.id
    taken = delete(EarlierHolderRow).filter_by(name=name, alias=alias)
    session.execute(taken.where(EarlierHolderRow.id >= target.id))
    history.record(session, row, "rollback", alias=alias, previous=before.number)
    return Move(name, alias, row.number, before.number)


def remove(session: Session, name: str, alias: str, **evidence: object) -> Move:
    before = versions.resolve(session, Reference(name, alias=alias))
    for table in (AliasRow, EarlierHolderRow):
        session.execute(delete(table).filter_by(name=name, alias=alias))
    history.record(session, before, "unalias", alias=alias, **evidence)
    return Move(name, alias, None, before.number)


def require_unneeded(session: Session, row: VersionRow) -> None:
    reasons = []
    for alias in session.scalars(select(AliasRow).filter_by(name=row.name).order_by("alias")):
        target = _rollback_target(session, alias)
        if alias.version_id == row.id:
            reasons.append(f"It holds {row.name}@{alias.alias}.")
        elif target and target.version_id == row.id:
            reasons.append(f"{row.name}@{alias.alias} would roll back to it.")
    if reasons:
        raise RefusedError(
            f"{row.label} is still needed.",
            reasons,
            "Promote other versions first, or drop an alias with `adapterctl unalias NAME@ALIAS`.",
        )


def _rollback_target(session: Session, alias: AliasRow) -> EarlierHolderRow | None:
    # The holder may be on top of its own stack, if what lay between them was removed.
    return session.scalar(
        select(EarlierHolderRow)
        .filter_by(name=alias.name, alias=alias.alias)
        .where(EarlierHolderRow.version_id != alias.version_id)
        .order_by(EarlierHolderRow.id.desc())
        .limit(1)
    )

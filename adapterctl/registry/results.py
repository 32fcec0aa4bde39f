"""Eval results. They belong to content, and show on every version that has that content."""

import math
from dataclasses import asdict, dataclass

from sqlalchemy import ColumnElement, and_, delete, or_, select
from sqlalchemy.orm import Session

from adapterctl.documents import Json, digest_of
from adapterctl.registry.tables import About, BaseRow, MetricRow, ResultRow, VersionRow
from adapterctl.registry.values import Result


@dataclass(frozen=True, slots=True)
class Subject:
    """What was scored."""

    adapter: str | None  # Its digest; None for the base alone.
    base: str  # Its fingerprint; its key where that is not known yet.
    behaviour: str  # From `bases.behaviour_of`.
    quantisation: str = "none"  # From `quantisation_of`.


def quantisation_of(training: Json) -> str:
    """A word for the weights that an adapter runs on. With no record, those are the base's own."""
    scheme = training.get("trained_on")
    if not scheme:
        return "none"
    return f"{scheme['kind']}-{scheme['block_size']}" + "-double" * bool(scheme["double"])


def subject_of(row: VersionRow) -> Subject:
    base = row.base.fingerprint or row.base_key
    return Subject(row.digest, base, row.base.behaviour, row.quantisation)


def concerns_version(table: type[About]) -> ColumnElement[bool]:
    """Joins ``table`` to a query over versions and their bases."""
    return and_(
        table.adapter == VersionRow.digest,
        or_(table.base == BaseRow.fingerprint, table.base == BaseRow.key),
        table.behaviour == BaseRow.behaviour,
        table.quantisation == VersionRow.quantisation,
    )


def find(session: Session, key: str) -> bytes | None:
    """The scores that were stored under ``key``."""
    return session.scalar(select(ResultRow.scores).filter_by(key=key, imported=False))


def put(
    session: Session, key: str, subject: Subject, result: Result, scores: bytes | None = None
) -> None:
    """Store a result in place of any with that key."""
    session.execute(delete(ResultRow).filter_by(key=key))
    fields = asdict(subject) | asdict(result)
    metrics = fields.pop("metrics")
    session.add(row := ResultRow(key=key, scores=scores, **fields))
    session.flush()
    session.add_all(
        MetricRow(result_id=row.id, name=name, value=value)
        for name, value in metrics.items()
        if math.isfinite(value)
    )


def put_imported(session: Session, row: VersionRow, result: Result) -> None:
    key = digest_of(["imported", row.digest, row.base_key, row.quantisation, result.task])
    imported = Result(result.task, result.metrics, result.items, result.source, imported=True)
    put(session, key, subject_of(row), imported)

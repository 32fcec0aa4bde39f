"""Eval results. They belong to content, and show on every version that has that content."""

import math
from dataclasses import asdict, dataclass

from sqlalchemy import ColumnElement, Connection, Table, and_, or_, select

from adapterctl.documents import Json, digest_of
from adapterctl.registry import references, rows
from adapterctl.registry.rows import VersionRow
from adapterctl.registry.tables import BASES, METRICS, RESULTS, VERSIONS
from adapterctl.registry.values import Result

# Of several results for a task, our own count before imported ones, and then the newest.
BEST_FIRST = (RESULTS.c.imported, RESULTS.c.id.desc())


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
    return Subject(row.digest, row.fingerprint or row.base_key, row.behaviour, row.quantisation)


def concerns_version(table: Table) -> ColumnElement[bool]:
    """Joins the results or the verdicts to a query over versions and their bases."""
    return and_(
        table.c.adapter == VERSIONS.c.digest,
        or_(table.c.base == BASES.c.fingerprint, table.c.base == BASES.c.key),
        table.c.behaviour == BASES.c.behaviour,
        table.c.quantisation == VERSIONS.c.quantisation,
    )


def find(connection: Connection, key: str) -> bytes | None:
    """The scores that were stored under ``key``."""
    query = select(RESULTS.c.scores).filter_by(key=key, imported=False)
    scores: bytes | None = connection.scalar(query)
    return scores


def put(
    connection: Connection, key: str, subject: Subject, result: Result, scores: bytes | None = None
) -> None:
    """Store a result in place of any with that key."""
    connection.execute(RESULTS.delete().filter_by(key=key))
    fields = asdict(subject) | asdict(result)
    metrics = [
        (name, value) for name, value in fields.pop("metrics").items() if math.isfinite(value)
    ]
    added = rows.add(connection, RESULTS, key=key, scores=scores, **fields)
    rows.add_all(
        connection, METRICS, ({"result_id": added, "name": n, "value": v} for n, v in metrics)
    )


def put_imported(connection: Connection, row: VersionRow, result: Result) -> None:
    """A stranger wrote it, so one that can't be stored is passed over."""
    texts = (result.task, result.source, *result.metrics)
    if not all(map(references.is_storable, texts)) or not 0 <= (result.items or 0) < 1 << 31:
        return
    key = digest_of(["imported", row.digest, row.base_key, row.quantisation, result.task])
    imported = Result(result.task, result.metrics, result.items, result.source, imported=True)
    put(connection, key, subject_of(row), imported)

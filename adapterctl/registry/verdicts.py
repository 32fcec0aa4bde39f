"""The gate's verdicts. Like results they belong to content, so a folder's holds for its version."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict

from sqlalchemy import ColumnElement, Connection, select

from adapterctl.documents import Json, digest_of
from adapterctl.registry import history, results, rows, versions
from adapterctl.registry.results import Subject
from adapterctl.registry.rows import VersionRow
from adapterctl.registry.tables import VERDICTS, VERSIONS
from adapterctl.registry.values import Ruling

GRAVEST_FIRST = ("refuse", "inconclusive", "pass")


def record(
    connection: Connection,
    subject: Subject,
    suite: str,
    suite_digest: str,
    verdict: str,
    report: Json,
) -> None:
    earlier = select(VERDICTS).filter_by(**asdict(subject), suite_digest=suite_digest)
    last = connection.execute(earlier.order_by(VERDICTS.c.id.desc()).limit(1)).first()
    if last and (last.verdict, digest_of(last.report)) == (verdict, digest_of(report)):
        return  # A job that is run again says nothing new.
    found = {"suite": suite, "suite_digest": suite_digest, "verdict": verdict}
    found |= {"against": report["against"]} if report.get("against") else {}
    rows.add(connection, VERDICTS, **asdict(subject), **found, report=report)
    for row in versions.with_digest(connection, subject.adapter or ""):
        if results.subject_of(row) == subject:
            history.record(connection, row, "gate", **found)


def has_any(connection: Connection, digest: str) -> bool:
    """Whether an adapter has a verdict on any base."""
    return connection.scalar(select(VERDICTS.c.id).filter_by(adapter=digest).limit(1)) is not None


def standing(connection: Connection, row: VersionRow) -> list[Ruling]:
    """A version's verdicts that no later one replaces, oldest first."""
    return list(standing_of_each(connection, VERSIONS.c.id == row.id)[row.id].values())


def standing_of_each(
    connection: Connection, *conditions: ColumnElement[bool]
) -> defaultdict[int, dict[int, Ruling]]:
    """By the version's id, and then by the verdict's."""
    query = select(VERSIONS.c.id, VERDICTS.c.id, *rows.columns(Ruling, VERDICTS))
    query = query.select_from(rows.ON_BASES.join(VERDICTS, results.concerns_version(VERDICTS)))
    found = defaultdict[int, dict[int, Ruling]](dict)
    for version, key, *values in connection.execute(
        query.where(*conditions).order_by(VERDICTS.c.id)
    ):
        ruling = Ruling(*values)
        kept = {k: old for k, old in found[version].items() if not ruling.replaces(old)}
        found[version] = kept | {key: ruling}
    return found


def reports(connection: Connection, ids: Iterable[int]) -> dict[int, Json]:
    query = select(VERDICTS.c.id, VERDICTS.c.report).where(VERDICTS.c.id.in_(ids))
    return dict(connection.execute(query).all())


def deciding(rulings: list[Ruling], holder: str | None) -> Ruling | None:
    """Of the standing verdicts under one suite, the one that a promotion over ``holder`` rests on.

    A failure against a release counts until there is a verdict against the holder itself.
    """
    compared = [ruling for ruling in rulings if holder and ruling.against]
    with_holder = [ruling for ruling in compared if ruling.against == holder]
    counting = (with_holder or compared) + rulings[-1:]
    return min(reversed(counting), key=lambda r: GRAVEST_FIRST.index(r.verdict), default=None)

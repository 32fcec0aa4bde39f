"""The gate's verdicts. Like results they belong to content, so a folder's holds for its version."""

from collections import defaultdict
from dataclasses import asdict, fields

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from adapterctl.documents import Json, digest_of
from adapterctl.registry import history, results, versions
from adapterctl.registry.results import Subject
from adapterctl.registry.tables import VerdictRow, VersionRow
from adapterctl.registry.values import Ruling

GRAVEST_FIRST = ("refuse", "inconclusive", "pass")


def record(
    session: Session, subject: Subject, suite: str, suite_digest: str, verdict: str, report: Json
) -> None:
    earlier = select(VerdictRow).filter_by(**asdict(subject), suite_digest=suite_digest)
    last = session.scalar(earlier.order_by(VerdictRow.id.desc()).limit(1))
    if last and (last.verdict, digest_of(last.report)) == (verdict, digest_of(report)):
        return  # A job that is run again says nothing new.
    found = {"suite": suite, "suite_digest": suite_digest, "verdict": verdict}
    found |= {"against": report["against"]} if report.get("against") else {}
    session.add(VerdictRow(**asdict(subject), **found, report=report))
    for row in versions.with_digest(session, subject.adapter or ""):
        if results.subject_of(row) == subject:
            history.record(session, row, "gate", **found)


def has_any(session: Session, digest: str) -> bool:
    """Whether an adapter has a verdict on any base."""
    return session.scalar(select(VerdictRow.id).filter_by(adapter=digest).limit(1)) is not None


def standing(session: Session, row: VersionRow) -> list[Ruling]:
    """A version's verdicts that no later one replaces, oldest first."""
    return list(standing_of_each(session, VersionRow.id == row.id)[row.name, row.number].values())


def standing_of_each(
    session: Session, *conditions: ColumnElement[bool]
) -> defaultdict[tuple[str, int], dict[int, Ruling]]:
    """By name and number, and then by the verdict's id."""
    columns = [getattr(VerdictRow, field.name) for field in fields(Ruling)]
    query = select(VersionRow.name, VersionRow.number, VerdictRow.id, *columns)
    query = query.select_from(VersionRow).join(VersionRow.base).where(*conditions)
    query = query.join(VerdictRow, results.concerns_version(VerdictRow))
    found = defaultdict[tuple[str, int], dict[int, Ruling]](dict)
    for name, number, key, *values in session.execute(query.order_by(VerdictRow.id)):
        ruling = Ruling(*values)
        kept = {k: old for k, old in found[name, number].items() if not ruling.replaces(old)}
        found[name, number] = kept | {key: ruling}
    return found


def deciding(rulings: list[Ruling], holder: str | None) -> Ruling | None:
    """Of the standing verdicts under one suite, the one that a promotion over ``holder`` rests on.

    A failure against a release counts until there is a verdict against the holder itself.
    """
    compared = [ruling for ruling in rulings if holder and ruling.against]
    counting = ([ruling for ruling in compared if ruling.against == holder] or compared) + rulings[
        -1:
    ]
    return min(reversed(counting), key=lambda r: GRAVEST_FIRST.index(r.verdict), default=None)

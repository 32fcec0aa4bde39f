"""The gate's verdicts. Like results they belong to content, so a folder's holds for its version."""

from dataclasses import asdict

from sqlalchemy import select
from sqlalchemy.orm import Session

from adapterctl.documents import Json, digest_of
from adapterctl.registry import history, results, versions
from adapterctl.registry.results import Subject
from adapterctl.registry.tables import VerdictRow, VersionRow
from adapterctl.registry.values import Ruling


def record(
    session: Session, subject: Subject, suite: str, suite_digest: str, verdict: str, report: Json
) -> None:
    earlier = select(VerdictRow).filter_by(**asdict(subject), suite_digest=suite_digest)
    last = session.scalar(earlier.order_by(VerdictRow.id.desc()).limit(1))
    if last and (last.verdict, digest_of(last.report)) == (verdict, digest_of(report)):
        return  # A job that is run again says nothing new.
    found = {"suite": suite, "suite_digest": suite_digest, "verdict": verdict}
    session.add(VerdictRow(**asdict(subject), **found, report=report))
    for row in versions.with_digest(session, subject.adapter or ""):
        if results.subject_of(row) == subject:
            history.record(session, row, "gate", **found)


def newest(session: Session, row: VersionRow) -> dict[str, Ruling]:
    """A version's last verdict under each suite, by the suite's digest."""
    query = select(VerdictRow).select_from(VersionRow).join(VersionRow.base)
    query = query.join(VerdictRow, results.concerns_version(VerdictRow))
    return {
        found.suite_digest: Ruling(
            found.suite, found.suite_digest, found.verdict, found.author, found.time
        )
        for found in session.scalars(query.where(VersionRow.id == row.id).order_by(VerdictRow.id))
    }

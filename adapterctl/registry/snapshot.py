"""The whole registry in a few queries, however many versions it has."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import Session

from adapterctl.documents import Json
from adapterctl.registry import history, listing, protections, sizes, verdicts
from adapterctl.registry.database import Database
from adapterctl.registry.tables import FileRow, NoteRow, VerdictRow, VersionRow
from adapterctl.registry.values import Event, File, Note, Protection, Ruling, Version

_VERSIONS_PER_QUERY = 250


@dataclass(frozen=True, slots=True)
class Record:
    version: Version
    files: list[File] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    rulings: dict[int, Ruling] = field(default_factory=dict)  # Those that stand, newest first.
    events: list[Event] = field(default_factory=list)

    @property
    def latest(self) -> list[Ruling]:
        """Less those under a suite as it was before an edit."""
        rulings = list(reversed(self.rulings.values()))
        digests = {ruling.suite: ruling.suite_digest for ruling in rulings}
        return [ruling for ruling in rulings if ruling.suite_digest == digests[ruling.suite]]


@dataclass(frozen=True, slots=True)
class Snapshot:
    names: dict[str, list[Record]]  # In alphabetical order, each from its newest version.
    events: dict[str, list[Event]]  # By name, oldest first. Those of removed versions too.
    protections: list[Protection]

    @property
    def records(self) -> list[Record]:
        return [record for records in self.names.values() for record in records]


def take(session: Session) -> Snapshot:
    found = listing.search(session, listing.Query(every_version=True))
    found.sort(key=lambda version: (version.name.lower(), version.name, -version.version))
    records = {(version.name, version.version): Record(version) for version in found}
    each = select(VersionRow.name, VersionRow.number)

    files = each.add_columns(FileRow.name, FileRow.sha256, FileRow.size).join(FileRow)
    for name, number, *file in session.execute(files.order_by(FileRow.name)):
        records[name, number].files.append(File(*file))

    notes = each.add_columns(NoteRow.text, NoteRow.author, NoteRow.time).join(NoteRow)
    for name, number, *note in session.execute(notes.order_by(NoteRow.id)):
        records[name, number].notes.append(Note(*note))

    for key, rulings in verdicts.standing_of_each(session).items():
        records[key].rulings.update(reversed(rulings.items()))

    names, events = defaultdict(list), defaultdict(list)
    for record in records.values():
        names[record.version.name].append(record)
    for event in history.read(session, None, None):
        if event.name is not None:
            events[event.name].append(event)
            if about := records.get((event.name, event.version or 0)):
                about.events.append(event)
    return Snapshot(dict(names), dict(events), protections.every(session))


def figures(
    database: Database, records: Sequence[Record]
) -> Iterator[tuple[list[Json], sizes.Norms]]:
    """Each record's reports and sizes. They never change, so no writer need wait."""
    for start in range(0, len(records), _VERSIONS_PER_QUERY):
        batch = records[start : start + _VERSIONS_PER_QUERY]
        wanted = VerdictRow.id.in_([key for record in batch for key in record.rulings])
        with database.reading() as session:
            rows = session.execute(select(VerdictRow.id, VerdictRow.report).where(wanted))
            found = {key: report for key, report in rows}  # noqa: C416
            norms = sizes.of_digests(session, [record.version.digest for record in batch])
        for record in batch:  # One that was removed in the meantime has no sizes.
            yield [found[key] for key in record.rulings], norms.get(record.version.digest, {})

"""The whole registry, read a few names at a time, so that no writer waits for long."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, select

from adapterctl.documents import Json
from adapterctl.registry import history, listing, protections, rows, sizes, verdicts
from adapterctl.registry.database import Database
from adapterctl.registry.tables import BASES, FILES, NOTES, VERSIONS
from adapterctl.registry.values import Event, File, Note, Parent, Protection, Ruling, Version

_VERSIONS_PER_TURN = 500


class Member(NamedTuple):
    """As much of a version as another's lineage needs."""

    name: str
    version: int
    digest: str
    parents: Sequence[Parent]


@dataclass(frozen=True, slots=True)
class Record:
    id: int
    version: Version
    files: list[File]
    notes: list[Note]
    rulings: dict[int, Ruling]  # Those that stand, newest first.
    events: list[Event] = field(default_factory=list)

    @property
    def latest(self) -> list[Ruling]:
        """Less those under a suite as it was before an edit."""
        rulings = list(reversed(self.rulings.values()))
        digests = {ruling.suite: ruling.suite_digest for ruling in rulings}
        return [ruling for ruling in rulings if ruling.suite_digest == digests[ruling.suite]]


@dataclass(frozen=True, slots=True)
class Chapter:
    name: str
    records: list[Record]  # From its newest version.
    events: list[Event]  # Oldest first. Those of removed versions too.


class Snapshot:
    """It has the versions that there were when it was made, less any that are removed since."""

    def __init__(self, database: Database) -> None:
        self._database, self._newest = database, 0
        self._sizes: dict[str, int] = defaultdict(int)
        self.members: list[Member] = []
        every = select(*VERSIONS.c["id", "name", "number", "digest", "parents"]).order_by("id")
        with database.reading() as connection:
            for key, name, number, digest, parents in connection.execute(every):
                self._newest = key
                self._sizes[name] += 1
                self.members.append(
                    Member(name, number, digest, tuple(Parent(**p) for p in parents))
                )
            self.protections: list[Protection] = protections.every(connection)
            self.folders: set[str | None] = set(connection.scalars(select(BASES.c.path)))

    def chapters(self) -> Iterator[Chapter]:
        """In alphabetical order."""
        names, versions = [], 0
        for name in sorted(self._sizes, key=lambda name: (name.lower(), name)):
            names.append(name)
            if (versions := versions + self._sizes[name]) >= _VERSIONS_PER_TURN:
                yield from self._read(names)
                names, versions = [], 0
        yield from self._read(names)

    def figures(self, records: Sequence[Record]) -> list[tuple[list[Json], sizes.Norms]]:
        """Each record's reports and sizes. One that was removed in the meantime has no sizes."""
        with self._database.reading() as connection:
            reports = verdicts.reports(connection, [key for r in records for key in r.rulings])
            norms = sizes.of_versions(connection, [record.id for record in records])
        return [([reports[key] for key in r.rulings], norms.get(r.id, {})) for r in records]

    def _read(self, names: list[str]) -> list[Chapter]:
        with self._database.reading() as connection:
            records, events = self._records(connection, names), history.of_names(connection, names)
        chapters = {name: Chapter(name, [], []) for name in names}
        for (name, _), record in records.items():
            chapters[name].records.append(record)
        for event in events:
            chapters[str(event.name)].events.append(event)
            if about := records.get((str(event.name), event.version or 0)):
                about.events.append(event)
        return [chapter for chapter in chapters.values() if chapter.records]

    def _records(self, connection: Connection, names: list[str]) -> dict[tuple[str, int], Record]:
        wanted = VERSIONS.c.name.in_(names) & (VERSIONS.c.id <= self._newest)
        chosen = listing.EVERY.where(wanted).order_by(VERSIONS.c.number.desc())
        found = listing.describe(connection, chosen)
        files = rows.attached(connection, File, FILES, found)
        notes = rows.attached(connection, Note, NOTES, found)
        rulings = verdicts.standing_of_each(connection, wanted)
        return {
            (version.name, version.version): Record(
                key, version, files[key], notes[key], dict(reversed(rulings[key].items()))
            )
            for key, version in found.items()
        }

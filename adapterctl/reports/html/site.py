"""The site's files, one after another. No page grows with the registry."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from adapterctl import hub
from adapterctl.registry.snapshot import Chapter, Record, Snapshot
from adapterctl.registry.values import Event
from adapterctl.registry.verdicts import GRAVEST_FIRST
from adapterctl.reports.html import addresses, lineage, rendering, trends
from adapterctl.reports.html.entries import Entry, base_name
from adapterctl.reports.html.lineage import Lineage
from adapterctl.reports.html.rendering import Renderer

PER_PAGE = 100

_SCRIPT, _SEARCHED = "search.js", "searched.js"
_UP = "../../"
_NEAR_PAGES = 2


@dataclass(frozen=True, slots=True)
class Paging:
    page: int
    items: int

    @property
    def last(self) -> int:
        return max(math.ceil(self.items / PER_PAGE), 1)

    @property
    def span(self) -> range:
        return range((self.page - 1) * PER_PAGE, min(self.page * PER_PAGE, self.items))

    @property
    def linked(self) -> list[int]:
        near = range(self.page - _NEAR_PAGES, self.page + _NEAR_PAGES + 1)
        return sorted({1, *(page for page in near if 1 <= page <= self.last), self.last})


def _pages(items: int) -> list[Paging]:
    return [Paging(page + 1, items) for page in range(Paging(1, items).last)]


class Listed(NamedTuple):
    """A name's row in the index."""

    newest: Record
    versions: int
    holders: list[tuple[str, Record]]


class Writer:
    """It holds one name's versions at a time, and of the rest only what the index needs."""

    def __init__(self, snapshot: Snapshot, private: Iterable[str]) -> None:
        self._snapshot, self._family = snapshot, Lineage(snapshot.members)
        self._renderer = Renderer([*private, *snapshot.folders])
        protected = {(rule.name, rule.alias) for rule in snapshot.protections}
        self._page = partial(
            self._renderer.page,
            family=self._family,
            protected=protected,
            base_name=base_name,
            details=_details,
            chart=trends.chart,
            node=lineage,
            most=PER_PAGE,
        )
        self.adapters = self.versions = 0  # Written so far.

    def files(self) -> Iterator[tuple[str, str]]:
        """Each file's name and text."""
        for name in (rendering.STYLE, _SCRIPT):
            yield name, rendering.static(name)
        rows, searched, bases, standings = [], [], set(), Counter[str | None]()
        for chapter in self._snapshot.chapters():
            records = chapter.records
            rows.append(Listed(records[0], len(records), _holders(records)))
            yield from self._of_name(chapter, rows[-1])
            searched.append(self._searched(chapter))
            bases |= {r.version.base.fingerprint or r.version.base for r in records}
            standings.update(map(_standing, records))
        # A script, since a page that was opened from disk may not read a JSON file.
        yield _SEARCHED, f"window.searched = [{','.join(searched)}];\n"
        totals = {"versions": self.versions, "bases": len(bases), "standings": standings}
        for paging in _pages(len(rows)):
            shown = rows[paging.span.start : paging.span.stop]
            page = self._page("index.html", "", **totals, paging=paging, rows=shown)
            yield str(addresses.listing(paging.page)), page

    def _of_name(self, chapter: Chapter, row: Listed) -> Iterator[tuple[str, str]]:
        name, records = chapter.name, chapter.records
        page = partial(self._page, name=name, newest=row.newest.version, holders=row.holders)
        self.adapters += 1
        for paging in _pages(len(records)):
            some = records[paging.span.start : paging.span.stop]
            figures = zip(some, self._snapshot.figures(some), strict=True)
            entries = [Entry.of(record, *own) for record, own in figures]
            found = {"paging": paging, "entries": entries, "events": chapter.events}
            yield str(addresses.adapter(name, paging.page)), page("adapter.html", _UP, **found)
            for at, entry in zip(paging.span, entries, strict=True):
                beside = {"newer": records[at - 1 : at], "older": records[at + 1 : at + 2]}
                self.versions += 1
                address = addresses.version(name, entry.record.version.version)
                yield str(address), page("version.html", _UP, **beside, entry=entry)

    def _searched(self, chapter: Chapter) -> str:
        def row(record: Record) -> list[object]:
            version = record.version
            facts = [
                *(f"{version.name}@{alias}" for alias in version.aliases),
                *(f"{key}={value}" for key, value in version.tags.items()),
                *(line for note in record.notes for line in note.text.splitlines()),
                *(f"from:{parent.label}" for parent in self._family.parents(version)),
                *(base_name(version.base), version.method, version.author),
            ]
            shown = " · ".join(map(self._renderer.text, facts))
            return [version.version, _standing(record), shown, version.digest]

        found = [chapter.name, addresses.folder(chapter.name), list(map(row, chapter.records))]
        return json.dumps(found, separators=(",", ":"))


def _holders(records: list[Record]) -> list[tuple[str, Record]]:
    return sorted(((a, r) for r in records for a in r.version.aliases), key=lambda held: held[0])


def _standing(record: Record) -> str | None:
    """A pass under one suite does not hide a refusal under another."""
    found = {ruling.verdict for ruling in record.latest}
    return next((outcome for outcome in GRAVEST_FIRST if outcome in found), None)


def _details(event: Event) -> dict[str, object]:
    """What an event says, less its digests and the folders that it wrote to."""
    found = {
        key: value
        for key, value in event.details.items()
        if value is not None
        and not key.endswith("digest")
        and (key != "destination" or str(value).startswith(hub.SCHEME))
    }
    if "against" in found:
        found["against"] = rendering.public_name(found["against"])
    tags = found.pop("tags", {})
    return found | {key: "(removed)" if value is None else value for key, value in tags.items()}

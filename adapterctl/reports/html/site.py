"""The site's files, one after another. No page grows with the registry."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from adapterctl import hub
from adapterctl.registry.snapshot import Record, Snapshot
from adapterctl.registry.values import Event
from adapterctl.registry.verdicts import GRAVEST_FIRST
from adapterctl.reports.html import addresses, lineage, rendering, trends
from adapterctl.reports.html.entries import Entry, base_name
from adapterctl.reports.html.lineage import Lineage
from adapterctl.reports.html.rendering import Renderer

PER_PAGE = 100

_SCRIPT, _SEARCHED = "search.js", "searched.js"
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


def files(
    snapshot: Snapshot, entries: Iterator[Entry], private: Iterable[str]
) -> Iterator[tuple[str, str]]:
    """Each file's name and text. ``entries`` come in the order of the snapshot's records."""
    versions = [record.version for record in snapshot.records]
    renderer = Renderer([*private, *{version.base.path for version in versions}])
    family = Lineage(versions)
    protected = {(rule.name, rule.alias) for rule in snapshot.protections}
    shared = {"family": family, "protected": protected, "base_name": base_name}
    shared |= {"details": _details, "chart": trends.chart, "node": lineage, "most": PER_PAGE}

    for name in (rendering.STYLE, _SCRIPT):
        yield name, rendering.static(name)
    yield _SEARCHED, _searched(snapshot, family, renderer)

    names, totals = iter(snapshot.names.values()), _totals(snapshot)
    for paging in _pages(len(snapshot.names)):
        rows = [(records, _holders(records)) for records in islice(names, PER_PAGE)]
        page = renderer.page("index.html", "", **shared, **totals, paging=paging, rows=rows)
        yield str(addresses.listing(paging.page)), page

    for name, records in snapshot.names.items():
        own = shared | {"name": name, "newest": records[0].version, "holders": _holders(records)}
        for paging in _pages(len(records)):
            shown = list(islice(entries, len(paging.span)))
            found = {"paging": paging, "entries": shown, "events": snapshot.events.get(name, [])}
            page = renderer.page("adapter.html", "../../", **own, **found)
            yield str(addresses.adapter(name, paging.page)), page
            for at, entry in zip(paging.span, shown, strict=True):
                beside = {"newer": records[at - 1 : at], "older": records[at + 1 : at + 2]}
                page = renderer.page("version.html", "../../", **own, **beside, entry=entry)
                yield str(addresses.version(name, entry.record.version.version)), page


def _holders(records: list[Record]) -> list[tuple[str, Record]]:
    return sorted(((a, r) for r in records for a in r.version.aliases), key=lambda held: held[0])


def _standing(record: Record) -> str | None:
    """A pass under one suite does not hide a refusal under another."""
    found = {ruling.verdict for ruling in record.latest}
    return next((outcome for outcome in GRAVEST_FIRST if outcome in found), None)


def _totals(snapshot: Snapshot) -> dict[str, object]:
    records = snapshot.records
    return {
        "versions": len(records),
        "bases": len({r.version.base.fingerprint or r.version.base for r in records}),
        "standings": Counter(map(_standing, records)),
    }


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


def _searched(snapshot: Snapshot, family: Lineage, renderer: Renderer) -> str:
    """A script, since a page that was opened from disk may not read a JSON file."""

    def row(record: Record) -> list[object]:
        version = record.version
        facts = [
            *(f"{version.name}@{alias}" for alias in version.aliases),
            *(f"{key}={value}" for key, value in version.tags.items()),
            *(line for note in record.notes for line in note.text.splitlines()),
            *(f"from:{parent.label}" for parent in family.parents(version)),
            *(base_name(version.base), version.method, version.author),
        ]
        shown = " · ".join(map(renderer.text, facts))
        return [version.version, _standing(record), shown, version.digest]

    found = [[n, addresses.folder(n), list(map(row, rs))] for n, rs in snapshot.names.items()]
    return f"window.searched = {json.dumps(found, separators=(',', ':'))};\n"

"""The ``report`` verb."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from adapterctl.checkpoints.checkpoint import Location
from adapterctl.checkpoints.fingerprints import fingerprint
from adapterctl.errors import io_errors
from adapterctl.outputs.receipts import BaseRecord, Receipt
from adapterctl.outputs.staging import staged
from adapterctl.parallel import Progress
from adapterctl.paths import expanded
from adapterctl.registry import snapshot
from adapterctl.registry.database import Database
from adapterctl.registry.snapshot import Record
from adapterctl.registry.stores import Store
from adapterctl.reports.html import addresses, site
from adapterctl.reports.html.entries import Entry

_BYTES_PER_VERSION = 30_000  # About what one with 200 modules and a verdict takes.


@dataclass(slots=True)
class Site:
    index: str  # The page to open.
    adapters: int
    versions: int
    pages: int = 0


def report(
    output: Location,
    *,
    force: bool = False,
    progress: Progress | None = None,
) -> Site:
    """Write the registry as a static site, which opens from disk and holds no local path."""
    folder, database = expanded(output), Database()
    with database.reading() as session:
        taken = snapshot.take(session)
    records, store = taken.records, Store.of(database)
    places = [str(database), store.address.partition("?")[0]]
    own = [Path(place) for place in places if "://" not in place]
    result = Site(str(folder / addresses.INDEX), len(taken.names), len(records))
    with (
        io_errors(),
        staged(folder, own, len(records) * _BYTES_PER_VERSION, force) as stage,
    ):
        entries = _entries(database, records, progress)
        for name, text in site.files(taken, entries, places):
            stage.put(name, text.encode())
            result.pages += name.endswith(".html")
        stage.seal(
            Receipt(
                command="report",
                base=BaseRecord(None),
                results={"adapters": result.adapters, "versions": result.versions},
                fingerprint=fingerprint({}, {}),
                shards={},
                files=dict(sorted(stage.digests.items())),
            )
        )
    return result


def _entries(
    database: Database, records: list[Record], progress: Progress | None
) -> Iterator[Entry]:
    for done, figures in enumerate(snapshot.figures(database, records), 1):
        if progress:
            progress(done, len(records))
        yield Entry.of(records[done - 1], *figures)

"""The ``report`` verb."""

from dataclasses import dataclass
from pathlib import Path

from adapterctl.checkpoints.checkpoint import Location
from adapterctl.errors import io_errors
from adapterctl.outputs.receipts import BaseRecord, Receipt
from adapterctl.outputs.staging import staged
from adapterctl.parallel import Progress
from adapterctl.paths import expanded
from adapterctl.registry.database import Database
from adapterctl.registry.snapshot import Snapshot
from adapterctl.registry.stores import Store
from adapterctl.reports.html import addresses, site

_BYTES_PER_VERSION = 30_000  # About what one with 200 modules and a verdict takes.


@dataclass(frozen=True, slots=True)
class Site:
    index: str  # The page to open.
    adapters: int
    versions: int
    pages: int


def report(
    output: Location,
    *,
    force: bool = False,
    progress: Progress | None = None,
) -> Site:
    """Write the registry as a static site, which opens from disk and holds no local path."""
    folder, database = expanded(output), Database()
    snapshot, store = Snapshot(database), Store.of(database)
    places = [str(database), store.address.partition("?")[0]]
    own = [Path(place) for place in places if "://" not in place]
    total, pages = len(snapshot.members), 0
    with io_errors(), staged(folder, own, total * _BYTES_PER_VERSION, force) as stage:
        writer = site.Writer(snapshot, places)
        for name, text in writer.files():
            stage.put(name, text.encode())
            pages += name.endswith(".html")
            if progress and total:
                progress(writer.versions, total)
        counts = {"adapters": writer.adapters, "versions": writer.versions}
        stage.seal(Receipt.of_files("report", BaseRecord(None), stage.digests, results=counts))
    return Site(str(folder / addresses.INDEX), writer.adapters, writer.versions, pages)

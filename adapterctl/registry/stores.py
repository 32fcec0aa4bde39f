"""A registry's store: where it is, and reading and writing a version's files in it."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from sqlalchemy import Connection, select

from adapterctl import cache
from adapterctl.documents import digest_of
from adapterctl.errors import InputError, RefusedError, UsageError
from adapterctl.parallel import Workers
from adapterctl.paths import expanded
from adapterctl.registry import addresses, rows
from adapterctl.registry.blobs import Blobs, Folder, Remote
from adapterctl.registry.database import Database
from adapterctl.registry.tables import SETTINGS
from adapterctl.registry.values import File

_CLAIM = "If no other database uses this store now, run `adapterctl init --claim`."


def normalise(address: str) -> str:
    """The address as every member of a team can use it."""
    addresses.check(address, "The store's address")
    address = address.removeprefix("file://")
    url, _, query = address.partition("?")
    if not url.rpartition("://")[2].strip():
        raise UsageError("The store's address names no folder or bucket.")
    if "://" not in address:
        return os.path.realpath(expanded(address))
    options = dict(parse_qsl(query, keep_blank_values=True))
    has_more = options.keys() - {"endpoint_url"} or "?" in unquote(query)
    if has_more or {"@", "#"} & set(unquote(address)):
        raise UsageError(
            "The store's address is kept in the database, so it may hold no credentials.",
            hint="Its one option is ?endpoint_url=URL. Give credentials in the environment.",
        )
    return address


def _guest_key(address: str) -> str:
    return f"guest {digest_of(address)[:16]}"


class Store:
    """Each registry has a folder of its own in the store, so none can collect another's blobs."""

    def __init__(self, database: Database, address: str, identity: str) -> None:
        """With no ``address``, it lies beside the SQLite file, and moves with it."""
        self._is_own, file = not address, Path(str(database.file))
        self.address = address or str(file.with_name("blobs"))
        is_beside = self._is_own and Path(self.address).resolve().parent == file.resolve().parent
        self.owner = file.resolve().name if is_beside else database.place
        self.blobs: Blobs
        if "://" in self.address:
            url, _, query = self.address.partition("?")
            local = Folder(cache.folder("blobs") / identity)
            self.blobs = Remote(f"{url.rstrip('/')}/{identity}", dict(parse_qsl(query)), local)
        else:
            self.blobs = Folder(Path(self.address, identity))

    @classmethod
    def of(cls, database: Database) -> "Store":
        settings = database.settings()
        return cls(database, settings["store"], settings["identity"])

    def require_reachable(self) -> None:
        if self.blobs.owner() is not None:
            return
        if not self._is_own:
            raise InputError(
                f"This registry's files are not in {self.address}, as seen from here.",
                hint="Check the mount or the endpoint. If the store was moved, run "
                "`adapterctl init --store NEW`.",
            )
        self.claim()

    def claim(self) -> None:
        self.blobs.mark(self.owner)

    def require_claimed(self, connection: Connection) -> None:
        """A copy of a database has its store, and each would take the other's blobs for unused."""
        found, *guests = self._marked()
        if found != self.owner:
            whose = f"belongs to {found}" if found else "does not say which database it belongs to"
            raise RefusedError(
                f"The store {self.address} {whose}, and this is {self.owner}.",
                ["From a copy of a database, gc would delete files that the original needs."],
                _CLAIM,
            )
        keys = set(connection.scalars(select(SETTINGS.c.key)))
        if copies := [guest for guest in guests if _guest_key(guest) not in keys]:
            raise RefusedError(
                f"Another database has added to the store {self.address}: {', '.join(copies)}.",
                ["gc would delete files that it needs."],
                _CLAIM,
            )

    def _marked(self) -> list[str]:
        """The owner's address, then each other one from which a version has been added."""
        # Where the mark is empty, only a file of the default name is surely no copy.
        return (self.blobs.owner() or (addresses.FILE if self._is_own else "")).split("\n")

    def _sign(self, connection: Connection) -> None:
        """The owner sees this row only if this is itself, under another of its host's names."""
        if (marked := self._marked())[0] != self.owner:
            rows.put(connection, SETTINGS, key=_guest_key(self.owner), value=self.owner)
            if self.owner not in marked:
                self.blobs.mark("\n".join([*marked, self.owner]))

    def put(self, sources: Mapping[str, Path], workers: Workers) -> list[File]:
        self.require_reachable()
        stored = workers.map(self.blobs.put, sources.values())
        return [File(name, *blob) for name, blob in zip(sources, stored, strict=True)]

    def confirm(
        self, connection: Connection, files: Iterable[File], sources: Mapping[str, Path]
    ) -> None:
        """Call under the writers' lock. Until then, `gc` may take a blob that no row names."""
        current = connection.scalar(select(SETTINGS.c.value).filter_by(key="store"))
        if current != ("" if self._is_own else self.address):
            raise InputError("The registry's store has just been moved. Run this again.")
        self._sign(connection)
        for file in files:
            blob = (file.sha256, file.size)
            if (
                self.blobs.size(file.sha256) != file.size
                and self.blobs.put(sources[file.name]) != blob
            ):
                raise InputError(f"{sources[file.name]} changed while it was being stored.")

    def fetch(
        self, label: str, files: list[File], workers: Workers, unchecked: Collection[str] = ()
    ) -> dict[str, Path]:
        """A checked local copy of each file, by name. They are the store's own: only read them.

        The caller checks those that it names as ``unchecked``, against the adapter's digest.
        """

        def find(file: File) -> Path | None:
            found = self.blobs.unchecked(file.sha256) if file.name in unchecked else None
            return found or self.blobs.path(file.sha256)

        paths = dict(zip(files, workers.map(find, files), strict=True))
        if faults := [self.fault(file) for file, path in paths.items() if path is None]:
            self.require_reachable()
            raise RefusedError(f"The store has lost files of {label}.", faults, REPAIR)
        return {file.name: path for file, path in paths.items() if path}

    def fault(self, file: File) -> str:
        state = "missing" if self.blobs.size(file.sha256) is None else "damaged"
        return f"{file.name} is {state} (blob {file.sha256})."


REPAIR = "Adding the same folder again, under any name, repairs them."

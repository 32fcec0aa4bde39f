"""A registry version's files and facts, for the verbs that work on adapters."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.base_names import with_base
from adapterctl.adapters.folders import Found
from adapterctl.adapters.provenance import Training
from adapterctl.adapters.reading import read_files
from adapterctl.documents import Json
from adapterctl.errors import InputError
from adapterctl.parallel import Workers
from adapterctl.registry import bases, versions
from adapterctl.registry.bases import Pin
from adapterctl.registry.database import Database
from adapterctl.registry.references import Reference
from adapterctl.registry.stores import Store
from adapterctl.registry.values import File
from adapterctl.registry.versions import Draft


@dataclass(frozen=True, slots=True)
class Stored:
    reference: Reference  # By number.
    draft: Draft
    found: Found


@dataclass(frozen=True, slots=True)
class Listed:
    """A version whose files are still in the store."""

    reference: Reference  # By number.
    draft: Draft
    files: list[File]
    store: Store

    def fetch(self, workers: Workers, unchecked: Collection[str] = ()) -> Stored:
        paths = self.store.fetch(str(self.reference), self.files, workers, unchecked)
        return Stored(self.reference, self.draft, Found(paths))


def look_up(references: Iterable[Reference]) -> list[Listed]:
    store = Store.of(database := Database())
    with database.reading() as connection:
        rows = versions.resolve_all(connection, list(references))
        drafts, files = (
            versions.drafts_of(connection, rows),
            versions.files_of_each(connection, rows),
        )
    return [
        Listed(Reference(row.name, row.number), draft, own, store)
        for row, draft, own in zip(rows, drafts, files, strict=True)
    ]


def fetch(reference: Reference, workers: Workers) -> Stored:
    return look_up([reference])[0].fetch(workers)


def read(reference: Reference, workers: Workers, ignored: Collection[str] = ()) -> Adapter:
    return as_adapter(fetch(reference, workers), workers, ignored)


def as_adapter(version: Stored, workers: Workers, ignored: Collection[str] = ()) -> Adapter:
    return as_version(read_files(str(version.reference), version.found, workers, ignored), version)


def as_version(adapter: Adapter, version: Stored) -> Adapter:
    draft = version.draft
    return replace(
        adapter,
        version=str(version.reference),
        digest=draft.digest,
        config=with_base(adapter.config, draft.pin.base.name, draft.pin.base.revision),
        training=Training.from_json(draft.training, "the registry"),
    )


def has_name(name: str) -> bool:
    with Database().reading() as connection:
        return versions.has_name(connection, name)


def with_digest(digest: str) -> list[Reference]:
    with Database().reading() as connection:
        return [Reference(row.name, row.number) for row in versions.with_digest(connection, digest)]


def record_export(
    references: Iterable[Reference], command: str, destination: str, receipt: Json
) -> list[str]:
    """The output exists by now, so a registry that can't be written to is no reason to fail."""
    try:
        with Database().writing() as connection:
            for row in versions.resolve_all(connection, list(references)):
                versions.record_export(connection, row, command, destination, receipt)
    except InputError as error:
        return [f"The {command} is done, but is not on record. {error.summary}"]
    return []


def find_pin(key: str) -> Pin | None:
    with Database().reading() as connection:
        return bases.find(connection, key)

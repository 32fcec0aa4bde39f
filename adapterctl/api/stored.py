"""A registry version's files and facts, for the verbs that work on adapters."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from adapterctl.adapters.adapter import Adapter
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
from adapterctl.registry.values import Base
from adapterctl.registry.versions import Draft


@dataclass(frozen=True, slots=True)
class Stored:
    reference: Reference  # By number.
    draft: Draft
    found: Found


def fetch(reference: Reference, workers: Workers) -> Stored:
    database = Database()
    with database.reading() as session:
        row = versions.resolve(session, reference)
        reference, draft = Reference(row.name, row.number), versions.draft_of(row)
        files = versions.files_of(session, row)
    return Stored(reference, draft, Found(Store.of(database).fetch(str(reference), files, workers)))


def read(reference: Reference, workers: Workers, ignored: Collection[str] = ()) -> Adapter:
    return as_adapter(fetch(reference, workers), workers, ignored)


def as_adapter(version: Stored, workers: Workers, ignored: Collection[str] = ()) -> Adapter:
    label, draft = str(version.reference), version.draft
    adapter = read_files(label, version.found, workers, ignored)
    return replace(
        adapter,
        version=label,
        digest=draft.digest,
        config=adapter.config | base_fields(draft.pin.base),
        training=Training.from_json(draft.training, "the registry"),
    )


def base_fields(base: Base) -> Json:
    """How PEFT's config names a base."""
    return {"base_model_name_or_path": base.repository or base.path, "revision": base.revision}


def has_name(name: str) -> bool:
    with Database().reading() as session:
        return versions.has_name(session, name)


def with_digest(digest: str) -> list[Reference]:
    with Database().reading() as session:
        return [Reference(row.name, row.number) for row in versions.with_digest(session, digest)]


def record_export(
    references: Iterable[Reference], command: str, destination: str, receipt: Json
) -> list[str]:
    """The output exists by now, so a registry that can't be written to is no reason to fail."""
    try:
        with Database().writing() as session:
            for reference in references:
                row = versions.resolve(session, reference)
                versions.record_export(session, row, command, destination, receipt)
    except InputError as error:
        return [f"The {command} is done, but is not on record. {error.summary}"]
    return []


def find_pin(key: str) -> Pin | None:
    with Database().reading() as session:
        return bases.find(session, key)

"""The ``add`` and ``pull`` verbs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from adapterctl import hub
from adapterctl.adapters import folders
from adapterctl.api import drafts, pinning, sources, stored
from adapterctl.api.drafts import Checked, Claims
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.checkpoints.files import stays_inside
from adapterctl.errors import UsageError, some
from adapterctl.parallel import Workers
from adapterctl.registry import bases, listing, results, versions
from adapterctl.registry.bases import Pin
from adapterctl.registry.database import Database
from adapterctl.registry.stores import Store
from adapterctl.registry.values import Added, Parent, Result
from adapterctl.registry.versions import Draft


@dataclass(frozen=True, slots=True)
class Request:
    name: str
    claims: Claims
    tags: Mapping[str, str]
    note: str | None
    parents: Sequence[Location] = ()


@dataclass(frozen=True, slots=True)
class _Source:
    """An adapter, and what came with it."""

    checked: Checked
    base: Pin | None = None
    parents: list[Parent] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    origin: str | None = None
    remarks: list[str] = field(default_factory=list)


def add(location: Location, request: Request, workers: Workers) -> Added:
    label = os.fspath(location)
    if label.startswith(hub.SCHEME):
        return pull(folders.parse_repository(label), "", request, workers)
    if reference := sources.in_registry(location):
        version = stored.fetch(reference, workers)
        checked = Checked(stored.as_adapter(version, workers), version.found, {})
        source = _Source(checked, version.draft.pin, version.draft.parents)
    else:
        source = _Source(drafts.check(label, folders.locate(location), workers))
    return _register(source, request, workers)


def pull(repository: hub.Repository, subfolder: str, request: Request, workers: Workers) -> Added:
    from adapterctl.sharing import cards, manifests

    if subfolder and not stays_inside(subfolder):
        raise UsageError(f"{subfolder!r} is not a folder inside a repository.")
    # Asking first means that a cache alone, whose hashes nobody can confirm, will not do.
    commit = hub.look_up(repository).repository
    folder = folders.download(commit, subfolder)
    origin = "/".join(filter(None, [f"{hub.SCHEME}{commit}", subfolder]))
    checked = drafts.check(origin, folders.locate(folder), workers)
    manifest = manifests.read(folder)
    if manifest is None:
        source = _Source(checked, results=cards.results_in(folder / folders.CARD))
    elif manifest.digest == checked.adapter.digest:
        source = _Source(checked, manifest.pin(), manifest.parents, manifest.results)
    else:
        remark = "Its manifest is of an earlier adapter, so its base and results were not taken."
        source = _Source(checked, remarks=[remark])
    return _register(replace(source, origin=origin), request, workers)


def _register(source: _Source, request: Request, workers: Workers) -> Added:
    database, checked = Database(), source.checked
    store = Store.of(database)
    parents = [_parent(location, workers) for location in request.parents]
    draft = drafts.draft(checked.adapter, request.claims, source.base, stored.find_pin, workers)
    draft = replace(draft, parents=parents or source.parents, origin=source.origin)
    _fingerprint_twins(database, request.name, draft, workers)
    files = store.put(checked.found.files, workers)
    with database.writing() as session:
        row = versions.twin(session, request.name, draft)
        is_new = row is None
        if row is None:
            store.confirm(files, checked.found.files)
            checked.require_unchanged()
            row = versions.insert(session, request.name, draft, files)
        elif row.base_key == draft.pin.key or (
            row.base.hashes and row.base.hashes == draft.pin.hashes
        ):
            bases.save(session, replace(draft.pin, key=row.base_key))
        else:
            bases.save(session, draft.pin)  # Another place where its base can be found.
        versions.annotate(session, row, request.tags, request.note)
        for result in source.results:
            results.put_imported(session, row, result)
        details = listing.details(session, row)
    remarks = [*source.remarks, *checked.adapter.repairs]
    if differing := [file.name for file in files if file not in details.files]:
        remarks.append(f"It keeps the files that it was added with, not this {some(differing)}.")
    if parents and parents != details.parents:
        remarks.append("It keeps the parents that it was added with.")
    if details.trained_on is None:
        remarks.append("Nothing says how training loaded the base. For QLoRA, pass --trained-on.")
    return Added(**vars(details), is_new=is_new, remarks=remarks)


def _parent(location: Location, workers: Workers) -> Parent:
    if reference := sources.in_registry(location):
        with Database().reading() as session:
            row = versions.resolve(session, reference)
            return Parent(row.digest, row.label)
    return Parent(sources.read(location, workers).digest)


def _fingerprint_twins(database: Database, name: str, draft: Draft, workers: Workers) -> None:
    """A folder may be a copy of the Hub base that this adapter was added on before."""
    base = draft.pin.base
    if not (base.path and base.fingerprint):
        return
    with database.reading() as session:
        rows = versions.with_digest(session, draft.digest, name)
        pins = [bases.pin_of(row.base) for row in rows if row.base.fingerprint is None]
    for pin in pins:
        if not pinning.unconfirmed(pin, Path(base.path), workers):
            with database.writing() as session:
                bases.save(session, pin.measured(base.fingerprint, draft.pin.tensors))

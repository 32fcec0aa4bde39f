"""The ``add`` and ``pull`` verbs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from adapterctl import hub
from adapterctl.adapters import folders
from adapterctl.adapters.norms import update_norms
from adapterctl.api import drafts, pinning, sources, stored
from adapterctl.api.drafts import Checked, Claims
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.checkpoints.files import stays_inside
from adapterctl.errors import InputError, UsageError, some
from adapterctl.parallel import Workers
from adapterctl.registry import bases, listing, results, sizes, versions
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
    try:
        manifest, remarks = manifests.read(folder), []
    except InputError:
        manifest, remarks = None, ["Its manifest can't be read by this release, and was ignored."]
    if manifest is None:
        try:
            stated = cards.results_in(cards.parse(cards.text_of(folder / folders.CARD)))
        except InputError as error:
            stated, remarks = [], [*remarks, f"Its card was ignored. {error.summary}"]
        source = _Source(checked, results=stated, remarks=remarks)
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
    draft = _compare_with_twins(database, request.name, draft, workers)
    measuring = workers.map(update_norms, [checked.adapter])  # While the files are copied.
    files, (norms,) = store.put(checked.found.files, workers), measuring
    with database.writing() as connection:
        row = versions.twin(connection, request.name, draft)
        is_new = row is None
        if row is None:
            store.confirm(connection, files, checked.found.files)
            checked.require_unchanged()
            row = versions.insert(connection, request.name, draft, files)
            sizes.put(connection, row, norms)
        else:
            bases.save(connection, draft.pin)  # Another place where its base can be found.
        versions.annotate(connection, row, request.tags, request.note)
        for result in source.results:
            results.put_imported(connection, row, result)
        details, training = listing.details(connection, row), row.training
    remarks = [*source.remarks, *checked.adapter.repairs]
    if differing := [file.name for file in files if file not in details.files]:
        remarks.append(f"It keeps the files that it was added with, not this {some(differing)}.")
    if parents and parents != details.parents:
        remarks.append("It keeps the parents that it was added with.")
    if draft.training and draft.training != training:
        remarks.append("It keeps what was on record of how training loaded the base.")
    elif details.trained_on is None:
        remarks.append("Nothing says how training loaded the base. For QLoRA, pass --trained-on.")
    return Added(**vars(details), is_new=is_new, remarks=remarks)


def _parent(location: Location, workers: Workers) -> Parent:
    if reference := sources.in_registry(location):
        with Database().reading() as connection:
            row = versions.resolve(connection, reference)
            return Parent(row.digest, row.label)
    return Parent(sources.read(location, workers).digest)


def _compare_with_twins(database: Database, name: str, draft: Draft, workers: Workers) -> Draft:
    """This adapter may be there already, on a Hub base of which the other's folder is a copy."""
    with database.reading() as connection:
        twins = versions.with_digest(connection, draft.digest, name)
        pins = [bases.pin_of(connection, row) for row in twins]
    for pin in pins:
        if (measured := pinning.from_folder(pin, draft.pin, workers)) != pin:
            with database.writing() as connection:
                bases.save(connection, measured)
        draft = replace(draft, pin=pinning.from_folder(draft.pin, pin, workers))
    return draft

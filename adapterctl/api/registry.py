"""The registry's verbs. Those that touch no files import neither NumPy nor the store."""

from __future__ import annotations

import builtins
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Token
from typing import TYPE_CHECKING, Literal, Self

from adapterctl.errors import UsageError, io_errors
from adapterctl.garbage import uncollected
from adapterctl.paths import expanded

with uncollected():
    from adapterctl.api import promotion
    from adapterctl.registry import (
        addresses,
        aliases,
        filters,
        history,
        listing,
        protections,
        references,
        versions,
    )
    from adapterctl.registry.database import Database
    from adapterctl.registry.values import Added, Details, Event, Move, Protection, Removed, Version

if TYPE_CHECKING:
    from adapterctl.api.get import Copy
    from adapterctl.api.push import Pushed
    from adapterctl.checkpoints.bitsandbytes import Kind
    from adapterctl.checkpoints.checkpoint import Location
    from adapterctl.parallel import Progress, Workers
    from adapterctl.registry.upkeep import Collected, Health, Setup, Upgrade


class Registry:
    """The registry at ``db``: a PostgreSQL URL, or the path of an SQLite file.

    The default is ``ADAPTERCTL_DB``, or else the one in ``ADAPTERCTL_HOME``. Inside a ``with``
    block, `adapterctl.merge` and the other verbs look references up in this one.
    """

    def __init__(self, db: str | os.PathLike[str] | None = None) -> None:
        self._database = Database(db)
        self._entered: list[Token[str | None]] = []

    def __repr__(self) -> str:
        return f"Registry({str(self._database)!r})"

    def __enter__(self) -> Self:
        self._entered.append(addresses.chosen.set(self._database.address))
        return self

    def __exit__(self, *exception: object) -> None:
        addresses.chosen.reset(self._entered.pop())

    def _current(self) -> Registry:
        """A twin to enter, so that threads can share this one."""
        return Registry(self._database.address)

    @contextmanager
    def _working(self, progress: Progress | None = None) -> Iterator[Workers]:
        from adapterctl.parallel import Workers

        with self._current(), io_errors(), Workers(None, progress) as workers:
            yield workers

    def add(
        self,
        adapter: Location,
        name: str,
        *,
        base: Location | None = None,
        trained_on: Kind | Literal["none"] | None = None,
        block_size: int | None = None,
        double_quant: bool | None = None,
        tags: Mapping[str, str] | None = None,
        note: str | None = None,
        parents: Sequence[Location] = (),
        allow_base_mismatch: bool = False,
        progress: Progress | None = None,
    ) -> Added:
        """Check an adapter and store it as the next version of ``name``, unless it is one."""
        with uncollected():
            from adapterctl.api import add, drafts, inputs

        claims = drafts.Claims(base, trained_on, block_size, double_quant, allow_base_mismatch)
        request = add.Request(
            references.check_name(name), claims, *_checked(tags, note), inputs.as_list(parents)
        )
        with self._working(progress) as workers:
            return add.add(adapter, request, workers)

    def pull(
        self,
        repository: str,
        name: str | None = None,
        *,
        subfolder: str | None = None,
        base: Location | None = None,
        trained_on: Kind | Literal["none"] | None = None,
        block_size: int | None = None,
        double_quant: bool | None = None,
        tags: Mapping[str, str] | None = None,
        note: str | None = None,
        allow_base_mismatch: bool = False,
    ) -> Added:
        """Add an adapter from the Hub. ``name`` defaults to the repository's own."""
        from adapterctl.adapters.folders import parse_repository
        from adapterctl.api import add, drafts

        found = parse_repository(repository)
        name = references.check_name(found.name.rpartition("/")[2] if name is None else name)
        claims = drafts.Claims(base, trained_on, block_size, double_quant, allow_base_mismatch)
        request = add.Request(name, claims, *_checked(tags, note))
        with self._working() as workers:
            return add.pull(found, re.sub(r"^\./|/+$", "", subfolder or ""), request, workers)

    def push(
        self,
        source: Location,
        repository: str,
        *,
        public: bool = False,
        tag: str | None = None,
        with_undo: bool = False,
        base: Location | None = None,
        trained_on: Kind | Literal["none"] | None = None,
        block_size: int | None = None,
        double_quant: bool | None = None,
        allow_base_mismatch: bool = False,
    ) -> Pushed:
        """Publish a version, an adapter's folder or a merged folder to the Hub, in one commit."""
        from adapterctl.api import drafts, push

        with self._working() as workers:
            claims = drafts.Claims(base, trained_on, block_size, double_quant, allow_base_mismatch)
            return push.push(source, repository, claims, tag, public, with_undo, workers)

    def get(self, reference: str, output: Location, *, force: bool = False) -> Copy:
        """Copy a version's files into the folder ``output``."""
        from adapterctl.api.get import get

        with self._working() as workers:
            return get(references.parse(reference), expanded(output), force, workers)

    def list(
        self,
        name: str | None = None,
        *,
        base: Location | None = None,
        tags: Mapping[str, str | None] | None = None,
        rank: int | None = None,
        alias: str | None = None,
        metrics: str | Sequence[str] = (),
        all_versions: bool = False,
        sort: str | None = None,
        reverse: bool = False,
        limit: int | None = None,
    ) -> builtins.list[Version]:
        """The versions that match. With no filter: each name's newest, and those with aliases."""
        query = filters.Query(
            name=name and references.check_name(name),
            base=None if base is None else os.fspath(base),
            tags=tags or {},
            rank=rank,
            alias=alias,
            metrics=(metrics,) if isinstance(metrics, str) else tuple(metrics),
            every_version=all_versions,
            sort=sort,
            reverse=reverse,
            limit=_limit(limit),
        )
        with self._database.reading() as connection:
            return listing.search(connection, query)

    def show(self, reference: str) -> Details:
        """All that is on record for one version."""
        with self._database.reading() as connection:
            return listing.details(
                connection, versions.resolve(connection, references.parse(reference))
            )

    def log(self, name: str | None = None, *, limit: int | None = None) -> builtins.list[Event]:
        """The history of a name, or of the whole registry, oldest first."""
        with self._database.reading() as connection:
            if name is not None:
                versions.require_name(connection, references.check_name(name))
            return history.read(connection, name, _limit(limit))

    def tag(
        self,
        reference: str,
        tags: Mapping[str, str] | None = None,
        *,
        remove: str | Collection[str] = (),
        note: str | None = None,
    ) -> Details:
        """Set and remove a version's tags, or attach a note to it."""
        tags, note = _checked(tags, note)
        remove = [remove] if isinstance(remove, str) else remove
        if not (tags or remove or note) or tags.keys() & set(remove):
            raise UsageError("Give tags to set, other tags to remove, or a note.")
        with self._database.writing() as connection:
            row = versions.resolve(connection, references.parse(reference))
            versions.annotate(connection, row, tags, note, remove)
            return listing.details(connection, row)

    def promote(
        self,
        reference: str,
        alias: str,
        *,
        run_gate: bool = False,
        trust_remote_code: bool = False,
        override: str | None = None,
    ) -> Move:
        """Point an alias at a version. A protected alias needs a pass, or an ``override``."""
        found = references.parse(reference)
        references.check_alias(alias)
        if _reason(override) and run_gate:
            raise UsageError("--override does not go with --run-gate.")
        if run_gate:
            with self._current():
                found = promotion.gate_if_needed(self._database, found, alias, trust_remote_code)
        return promotion.promote(self._database, found, alias, override)

    def protect(
        self, alias: str | None = None, *, suite: Location | None = None, remove: bool = False
    ) -> builtins.list[Protection]:
        """Set or remove the suite of ``ALIAS`` or ``NAME@ALIAS``. Returns every protection."""
        if (suite is not None) + remove != (alias is not None):
            raise UsageError("Give an alias with either --suite or --remove.")
        if alias is not None and suite is not None:
            with self._current(), io_errors():
                promotion.protect(self._database, alias, suite)
        elif alias is not None:
            with self._database.writing() as connection:
                protections.unprotect(connection, *promotion.parse_target(alias))
        with self._database.reading() as connection:
            return protections.every(connection)

    def rollback(self, reference: str) -> Move:
        """Return ``NAME@ALIAS`` to the version that held it before."""
        with self._database.writing() as connection:
            return aliases.roll_back(connection, *_alias_in(reference))

    def unalias(self, reference: str, *, override: str | None = None) -> Move:
        """Drop ``NAME@ALIAS``. Its versions stay. A protected alias needs an ``override``."""
        return promotion.unalias(self._database, *_alias_in(reference), _reason(override))

    def rm(self, reference: str) -> Removed:
        """Remove ``NAME:NUMBER``. Its number is not used again, and its files go at the next gc."""
        found = references.parse(reference)
        if found.number is None and found.alias is None:
            raise UsageError(f"Say which version of {found} to remove, as in {found}:1.")
        with self._database.writing() as connection:
            row = versions.resolve(connection, found)
            aliases.require_unneeded(connection, row)
            versions.remove(connection, row)
            return Removed(row.name, row.number, row.digest)

    def init(self, store: str | os.PathLike[str] | None = None, *, claim: bool = False) -> Setup:
        """Set the registry up, with its files in ``store``: a folder, or a URL such as s3://...

        After the database has moved, ``claim`` makes it the one that may `gc` the store.
        """
        from adapterctl.registry import upkeep

        with io_errors():
            return upkeep.set_up(self._database, os.fspath(store) if store else None, claim)

    def gc(self, *, dry_run: bool = False) -> Collected:
        """Delete the blobs that no version needs."""
        from adapterctl.registry import upkeep

        with io_errors():
            return upkeep.collect(self._database, dry_run)

    def fsck(self, *, quick: bool = False, progress: Progress | None = None) -> Health:
        """Check the rows, and every blob against its hash. Raises `DamageError` on a fault."""
        from adapterctl.registry import upkeep

        with self._working(progress) as workers:
            return upkeep.check(self._database, quick, workers)

    def upgrade(self) -> Upgrade:
        """Bring the schema up to this release's."""
        from adapterctl.registry import upkeep

        return upkeep.upgrade(self._database)

    def complete(self, typed: str, most: int = 200) -> builtins.list[str]:
        """The references that start with ``typed``."""
        with self._database.reading() as connection:
            return listing.completions(connection, typed, most)


def _checked(tags: Mapping[str, str] | None, note: str | None) -> tuple[dict[str, str], str | None]:
    found = {
        references.check_tag_key(key): references.check_text(str(value), f"The tag {key}")
        for key, value in (tags or {}).items()
    }
    return found, note and references.check_text(note, "The note")


def _limit(limit: int | None) -> int | None:
    if limit is not None and limit < 0:  # SQLite would take it for no limit.
        raise UsageError(f"The limit can't be {limit}.")
    return limit


def _reason(override: str | None) -> str | None:
    if override is not None and not references.check_text(override, "The reason").strip():
        raise UsageError("--override needs a reason.")
    return override


def _alias_in(reference: str) -> tuple[str, str]:
    found = references.parse(reference)
    if found.alias is None:
        raise UsageError(f"{reference} names no alias. Write it like {found.name}@prod.")
    return found.name, found.alias

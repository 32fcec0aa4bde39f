"""Set a registry up, collect its garbage and check it."""

import uuid
from dataclasses import dataclass

from sqlalchemy import exists, select, text
from sqlalchemy.orm import Session

from adapterctl import migrations
from adapterctl.errors import InputError, RefusedError, UsageError, count
from adapterctl.parallel import Workers
from adapterctl.registry import history, stores
from adapterctl.registry.database import Database
from adapterctl.registry.stores import Store
from adapterctl.registry.tables import FileRow, NameRow, SettingRow, VersionRow
from adapterctl.registry.values import File

_DELETED_PER_TURN = 50  # Writers wait while gc deletes, so it takes short turns.


@dataclass(frozen=True, slots=True)
class Setup:
    database: str
    store: str
    revision: str
    is_new: bool


@dataclass(frozen=True, slots=True)
class Upgrade:
    previous: str
    revision: str
    backup: str | None


@dataclass(frozen=True, slots=True)
class Collected:
    blobs: int
    bytes: int
    dry_run: bool


@dataclass(frozen=True, slots=True)
class Health:
    passed: bool
    blobs_checked: int
    bytes_checked: int
    unused_blobs: int  # No fault: `gc` takes them.
    problems: list[str]


class DamageError(RefusedError):
    """The registry is not whole. ``result`` has the figures."""

    def __init__(self, result: Health) -> None:
        super().__init__("The registry is damaged.", result.problems, stores.REPAIR)
        self.result = result


def set_up(database: Database, address: str | None) -> Setup:
    address = stores.normalise(address) if address else None
    is_new = False
    if database.revision() is None:
        if not (address or database.file):
            raise UsageError("A shared database needs a shared store.", hint="Pass --store.")
        identity = uuid.uuid4().hex
        Store(database, address or "", identity).blobs.mark()  # Before anything depends on it.
        is_new = database.create(address, identity)
    if address and address != Store.of(database).address:
        _move(database, address)
    (store := Store.of(database)).require_reachable()
    return Setup(str(database), store.address, migrations.HEAD, is_new)


def _move(database: Database, address: str) -> None:
    """Follow a store that was copied whole to another place. An empty one has nothing to copy."""
    before, store = Store.of(database), Store(database, address, database.settings()["identity"])
    with database.writing() as session:
        needed = _needed(session)
        if lacking := needed.items() - store.blobs.sizes().items() if needed else ():
            raise InputError(
                f"The registry's store is {before.address}, and {address} lacks "
                f"{count(len(lacking), 'blob')} of it.",
                hint="To move the store, copy all that it holds there first.",
            )
        store.blobs.mark()
        session.get_one(SettingRow, "store").value = address
        history.record(session, None, "init", store=address, previous=before.address)


def upgrade(database: Database) -> Upgrade:
    previous, backup = database.upgrade()
    return Upgrade(previous, migrations.HEAD, str(backup) if backup else None)


def collect(database: Database, dry_run: bool) -> Collected:
    (store := Store.of(database)).require_reachable()
    held = store.blobs.sizes()
    with database.reading() as session:
        unused = sorted(held.keys() - _needed(session).keys())
    if dry_run:
        return Collected(len(unused), sum(held[sha256] for sha256 in unused), True)
    deleted = []
    for start in range(0, len(unused), _DELETED_PER_TURN):
        batch = unused[start : start + _DELETED_PER_TURN]
        with database.writing() as session:  # No version can come to need them while this lasts.
            taken = set(session.scalars(select(FileRow.sha256).where(FileRow.sha256.in_(batch))))
            for sha256 in (sha256 for sha256 in batch if sha256 not in taken):
                store.blobs.delete(sha256)
                deleted.append(held[sha256])
    return Collected(len(deleted), sum(deleted) + store.blobs.sweep(), False)


def check(database: Database, quick: bool, workers: Workers) -> Health:
    (store := Store.of(database)).require_reachable()
    with database.reading() as session:
        problems = _row_faults(session, is_sqlite=database.file is not None)
        needed = _needed(session)
    held = store.blobs.sizes()
    workers.expect(sum(needed.values()))

    def is_sound(sha256: str) -> bool:
        sound = held.get(sha256) == needed[sha256] and (quick or store.blobs.is_intact(sha256))
        workers.advance(needed[sha256])
        return sound

    unsound = [
        s for s, sound in zip(needed, workers.map(is_sound, needed), strict=True) if not sound
    ]
    with database.reading() as session:  # Afresh, since a version may have gone in the meantime.
        for sha256 in unsound:
            users = select(FileRow, VersionRow).join(VersionRow).where(FileRow.sha256 == sha256)
            problems += [
                f"{version.label}: {store.fault(File(file.name, sha256, file.size))}"
                for file, version in session.execute(users.order_by(VersionRow.id))
            ]
    unused = len(held.keys() - needed.keys())
    health = Health(not problems, len(needed), sum(needed.values()), unused, problems)
    if problems:
        raise DamageError(health)
    return health


def _needed(session: Session) -> dict[str, int]:
    return dict(session.execute(select(FileRow.sha256, FileRow.size).distinct()).all())


def _row_faults(session: Session, is_sqlite: bool) -> list[str]:
    faults = []
    if is_sqlite:  # PostgreSQL keeps these itself, whichever program writes to it.
        faults += [line for line in session.scalars(text("PRAGMA integrity_check")) if line != "ok"]
        faults += [
            f"Row {row} of {table} refers to a missing row of {other}."
            for table, row, other, _ in session.execute(text("PRAGMA foreign_key_check"))
        ]
    versions = select(VersionRow).join(NameRow)
    for fault, condition in {
        "has no files": ~exists().where(FileRow.version_id == VersionRow.id),
        "has a number that was never given out": VersionRow.number > NameRow.last_number,
    }.items():
        faults += [f"{row.label} {fault}." for row in session.scalars(versions.where(condition))]
    return faults

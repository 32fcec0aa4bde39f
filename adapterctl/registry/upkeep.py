"""Set a registry up, collect its garbage and check it."""

import uuid
from dataclasses import dataclass

from sqlalchemy import Connection, exists, select, text

from adapterctl import migrations
from adapterctl.errors import InputError, RefusedError, UsageError, count
from adapterctl.parallel import Workers
from adapterctl.registry import history, rows, stores
from adapterctl.registry.database import Database
from adapterctl.registry.stores import Store
from adapterctl.registry.tables import FILES, NAMES, SETTINGS, VERSIONS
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


def set_up(database: Database, address: str | None, claim: bool) -> Setup:
    address = stores.normalise(address) if address else None
    is_new = False
    if database.revision() is None:
        if not (address or database.file):
            raise UsageError("A shared database needs a shared store.", hint="Pass --store.")
        identity = uuid.uuid4().hex
        Store(database, address or "", identity).claim()  # Before anything depends on it.
        is_new = database.create(address, identity)
    if address and address != Store.of(database).address:
        _move(database, address)
    (store := Store.of(database)).require_reachable()
    if claim:
        with database.writing() as connection:
            history.record(connection, None, "claim", database=store.owner)
            store.claim()
    return Setup(str(database), store.address, migrations.HEAD, is_new)


def _move(database: Database, address: str) -> None:
    """Follow a store that was copied whole to another place. An empty one has nothing to copy."""
    before, store = Store.of(database), Store(database, address, database.settings()["identity"])
    with database.writing() as connection:
        needed = _needed(connection)
        if lacking := needed.items() - store.blobs.sizes().items() if needed else ():
            raise InputError(
                f"The registry's store is {before.address}, and {address} lacks "
                f"{count(len(lacking), 'blob')} of it.",
                hint="To move the store, copy all that it holds there first.",
            )
        if store.blobs.owner() is None:  # A copy of the database may be following it too.
            store.claim()
        rows.put(connection, SETTINGS, key="store", value=address)
        history.record(connection, None, "init", store=address, previous=before.address)


def upgrade(database: Database) -> Upgrade:
    previous, backup = database.upgrade()
    return Upgrade(previous, migrations.HEAD, str(backup) if backup else None)


def collect(database: Database, dry_run: bool) -> Collected:
    (store := Store.of(database)).require_reachable()
    held = store.blobs.sizes()
    with database.writing() as connection:  # So that no `add` is halfway through signing.
        store.require_claimed(connection)
    with database.reading() as connection:
        unused = sorted(held.keys() - _needed(connection).keys())
    if dry_run:
        return Collected(len(unused), sum(held[sha256] for sha256 in unused), True)
    deleted = []
    for start in range(0, len(unused), _DELETED_PER_TURN):
        batch = unused[start : start + _DELETED_PER_TURN]
        with database.writing() as connection:  # No version can come to need them while this lasts.
            taken = set(connection.scalars(select(FILES.c.sha256).where(FILES.c.sha256.in_(batch))))
            for sha256 in (sha256 for sha256 in batch if sha256 not in taken):
                store.blobs.delete(sha256)
                deleted.append(held[sha256])
    return Collected(len(deleted), sum(deleted) + store.blobs.sweep(), False)


def check(database: Database, quick: bool, workers: Workers) -> Health:
    (store := Store.of(database)).require_reachable()
    with database.reading() as connection:
        problems = _row_faults(connection, is_sqlite=database.file is not None)
        needed = _needed(connection)
    held = store.blobs.sizes()
    workers.expect(sum(needed.values()))

    def is_sound(sha256: str) -> bool:
        sound = held.get(sha256) == needed[sha256] and (quick or store.blobs.is_intact(sha256))
        workers.advance(needed[sha256])
        return sound

    unsound = [
        s for s, sound in zip(needed, workers.map(is_sound, needed), strict=True) if not sound
    ]
    with database.reading() as connection:  # Afresh, since a version may have gone in the meantime.
        users = select(*VERSIONS.c["name", "number"], *rows.columns(File, FILES))
        users = users.join_from(VERSIONS, FILES).order_by(VERSIONS.c.id)
        for batch in rows.batches(unsound):
            problems += [
                f"{name}:{number}: {store.fault(File(*file))}"
                for name, number, *file in connection.execute(
                    users.where(FILES.c.sha256.in_(batch))
                )
            ]
    unused = len(held.keys() - needed.keys())
    health = Health(not problems, len(needed), sum(needed.values()), unused, problems)
    if problems:
        raise DamageError(health)
    return health


def _needed(connection: Connection) -> dict[str, int]:
    return dict(connection.execute(select(FILES.c.sha256, FILES.c.size).distinct()).all())


def _row_faults(connection: Connection, is_sqlite: bool) -> list[str]:
    faults = []
    if is_sqlite:  # PostgreSQL keeps these itself, whichever program writes to it.
        faults += [
            line for line in connection.scalars(text("PRAGMA integrity_check")) if line != "ok"
        ]
        faults += [
            f"Row {row} of {table} refers to a missing row of {other}."
            for table, row, other, _ in connection.execute(text("PRAGMA foreign_key_check"))
        ]
    last = select(NAMES.c.last_number).where(NAMES.c.name == VERSIONS.c.name).scalar_subquery()
    for fault, condition in {
        "has no files": ~exists().where(FILES.c.version_id == VERSIONS.c.id),
        "has a number that was never given out": VERSIONS.c.number > last,
    }.items():
        faults += [f"{row.label} {fault}." for row in rows.versions(connection, condition)]
    return faults

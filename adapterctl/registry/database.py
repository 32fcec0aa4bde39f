"""Connections, transactions and the schema's revision, alike on SQLite and PostgreSQL."""

import functools
import os
import socket
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from adapterctl import migrations
from adapterctl.errors import InputError, UsageError, install_hint, io_errors
from adapterctl.paths import expanded
from adapterctl.registry import addresses
from adapterctl.registry.tables import SETTINGS

_WAIT_SECONDS = 600  # For another writer.
_CONNECT_SECONDS = 10
_PORT = 5432
_WRITERS_LOCK = int.from_bytes(b"adaptctl")  # Any number that no other program is likely to use.


class Database:
    """Creating one opens nothing. No connection outlives its transaction, so it can be forked."""

    def __init__(self, address: str | os.PathLike[str] | None = None) -> None:
        self._url = _parse(addresses.current() if address is None else os.fspath(address))

    def __str__(self) -> str:
        """The address without its password."""
        return str(self.file or self._url.set(drivername="postgresql", query={}))

    @property
    def address(self) -> str:
        return str(self.file or self._url.render_as_string(hide_password=False))

    @property
    def place(self) -> str:
        """Where it is, whoever asks. A path or localhost is another place on each machine."""
        here = socket.gethostname()
        if self.file:
            return f"{here}:{self.file.resolve()}"
        url = self._url
        host = str(url.query.get("host") or url.host or os.environ.get("PGHOST", "")).lower()
        port = url.query.get("port") or url.port or os.environ.get("PGPORT", _PORT)
        is_here = host in ("", "localhost", "::1") or host.startswith(("127.", "/"))
        return f"postgresql://{here if is_here else host}:{port}/{url.database or url.username}"

    @property
    def file(self) -> Path | None:
        return Path(str(self._url.database)) if self._url.drivername == "sqlite" else None

    def reading(self) -> AbstractContextManager[sa.Connection]:
        """One consistent view."""
        return self._on_current_schema(write=False)

    def writing(self) -> AbstractContextManager[sa.Connection]:
        """A transaction that no other writer runs beside. It commits if the block ends well."""
        return self._on_current_schema(write=True)

    def settings(self) -> dict[str, str]:
        with self.reading() as connection:
            return {row.key: row.value for row in connection.execute(sa.select(SETTINGS))}

    def revision(self) -> str | None:
        """None for a database that holds no registry."""
        if self.file and not self.file.exists():
            return None
        with self._transaction(write=False) as connection:
            return self._known_revision(connection)

    def create(self, store: str | None = None, identity: str | None = None) -> bool:
        """Make the tables. False if they were there: someone else may have been quicker."""
        if self.file:
            with io_errors():
                self.file.parent.mkdir(parents=True, exist_ok=True)
        with self._transaction(write=True) as connection:
            if self._known_revision(connection):
                return False
            if sa.inspect(connection).get_table_names():
                raise InputError(
                    f"{self} holds another program's tables.", hint="Give an empty database."
                )
            migrations.upgrade(connection)
            settings = {"identity": identity or uuid.uuid4().hex, "store": store or ""}
            connection.execute(
                SETTINGS.insert(), [{"key": k, "value": v} for k, v in settings.items()]
            )
        return True

    def upgrade(self) -> tuple[str, Path | None]:
        """Returns the revision that it had, and the copy that was made of an SQLite file."""
        if self.revision() is None:
            self._bring_up(None)
        with self._transaction(write=True) as connection:
            before = self._known_revision(connection)
            assert before is not None
            if before == migrations.HEAD:
                return before, None
            backup = _back_up(self.file, before) if self.file else None
            migrations.upgrade(connection)
        return before, backup

    @contextmanager
    def _on_current_schema(self, write: bool) -> Iterator[sa.Connection]:
        """Checked in each transaction, since another release may upgrade it at any time."""
        while True:
            found = None
            if self.file is None or self.file.exists():
                with self._transaction(write) as connection:
                    if (found := self._known_revision(connection)) == migrations.HEAD:
                        yield connection
                        return
            self._bring_up(found)

    def _bring_up(self, found: str | None) -> None:
        """An SQLite file is made or upgraded unasked. A team's database is not."""
        if self.file:
            if not self.create():
                self.upgrade()
        elif found is None:
            raise InputError(
                f"{self} holds no registry.", hint="Set one up with `adapterctl init --store URL`."
            )
        else:
            raise InputError(
                f"{self} has schema {found}, and this release needs {migrations.HEAD}.",
                hint="Back it up, then run `adapterctl db upgrade`. "
                "Everyone who uses it will then need this release.",
            )

    def _known_revision(self, connection: sa.Connection) -> str | None:
        found = migrations.revision_of(connection)
        if found is not None and found not in migrations.REVISIONS:
            raise InputError(
                f"{self} has schema {found}, and this release knows up to {migrations.HEAD}.",
                hint="Upgrade adapterctl.",
            )
        return found

    @contextmanager
    def _transaction(self, write: bool) -> Iterator[sa.Connection]:
        try:
            with _engine(self._url).connect() as connection:
                (_begin_sqlite if self.file else _begin_postgresql)(connection, write)
                yield connection
                connection.commit()
        except sa.exc.DBAPIError as error:
            reason = " ".join(str(error.orig).split())
            # Not chained: a traceback would show the driver's own message.
            raise InputError(f"The registry at {self} failed: {reason}") from None
        except (sa.exc.StatementError, OverflowError, UnicodeEncodeError) as error:
            reason = str(getattr(error, "orig", error))
            raise InputError(f"The registry can't take that value: {reason}.") from error


def _parse(address: str) -> sa.URL:
    """No error here repeats the address, since it may hold a password."""
    addresses.check(address, "The database's address")
    if "://" not in address and not {"@", "="} & set(address) and address.strip():
        return sa.URL.create("sqlite", database=str(expanded(address).absolute()))
    form = "Write postgresql://USER:PASSWORD@HOST/DATABASE, or the path of an SQLite file."
    try:
        url = sa.make_url(address)
    except (sa.exc.ArgumentError, ValueError):
        if Path(address).is_absolute():
            return sa.URL.create("sqlite", database=address)
        raise UsageError("The database's address is not a URL.", hint=form) from None
    match url.get_backend_name():
        case "sqlite" if url.database and url.database != ":memory:":
            return _parse(str(expanded(url.database).absolute()))
        case "postgresql" | "postgres":
            # The rest of the password would be taken for a host or a database, and printed.
            if address.count("@") > (url.username is not None):
                raise UsageError("In the database's address, write @ as %40 and / as %2F.")
            return url.set(drivername="postgresql+psycopg")
    raise UsageError("The registry runs on PostgreSQL, or in an SQLite file.", hint=form)


@functools.cache
def _engine(url: sa.URL) -> sa.Engine:
    # SQLite keeps its default journal: a write-ahead log does not work in a home folder on NFS.
    options: dict[str, object] = {"timeout": _WAIT_SECONDS, "isolation_level": None}
    if url.drivername != "sqlite":
        options = {"connect_timeout": url.query.get("connect_timeout", _CONNECT_SECONDS)}
    try:
        return sa.create_engine(url, poolclass=sa.NullPool, connect_args=options)
    except sa.exc.ArgumentError:
        raise UsageError("The database's address has an invalid host or port.") from None
    except ImportError as error:
        raise InputError("PostgreSQL needs a driver.", hint=install_hint("postgres")) from error


def _begin_sqlite(connection: sa.Connection, write: bool) -> None:
    if write:
        connection.exec_driver_sql("PRAGMA foreign_keys = ON")
        connection.exec_driver_sql("PRAGMA synchronous = EXTRA")  # A commit survives a power cut.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")


def _begin_postgresql(connection: sa.Connection, write: bool) -> None:
    # A writer must see what was committed while it waited for the lock.
    connection.execution_options(isolation_level="READ COMMITTED" if write else "REPEATABLE READ")
    if write:
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_WAIT_SECONDS}s'")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITERS_LOCK})")


def _back_up(file: Path, revision: str) -> Path:
    backup = file.with_name(f"{file.name}.{revision}.backup")
    try:
        with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(backup)) as target:
            source.backup(target)
    except sqlite3.Error as error:
        raise InputError(f"Could not back {file} up before upgrading it: {error}.") from error
    return backup

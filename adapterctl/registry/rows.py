"""Read and write the rows that several modules share."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Select, Table, select

from adapterctl.documents import Json
from adapterctl.registry.tables import BASES, VERSIONS
from adapterctl.registry.values import Base

Value = TypeVar("Value")

_PER_QUERY = 500


@dataclass(frozen=True, slots=True)
class VersionRow:
    id: int
    name: str
    number: int
    digest: str
    base_key: str
    training: Json
    quantisation: str
    method: str
    task: str | None
    rank: int | None
    alpha: float | None
    targets: list[str]
    parameters: int
    parents: list[Json]
    origin: str | None
    behaviour: str  # This and the next are its base's.
    fingerprint: str | None

    @property
    def label(self) -> str:
        return f"{self.name}:{self.number}"


def columns(kind: type[Any], *tables: Table) -> list[ColumnElement[Any]]:
    """Those named as the fields of a dataclass, in their order."""
    found = {column.name: column for table in tables for column in table.c}
    return [found[field.name] for field in fields(kind)]


ON_BASES = VERSIONS.join(BASES)
PLACE = columns(Base, BASES)
EVERY_VERSION = select(*columns(VersionRow, BASES, VERSIONS)).select_from(ON_BASES)


def read(connection: Connection, kind: Callable[..., Value], query: Select[Any]) -> list[Value]:
    return [kind(*row) for row in connection.execute(query)]


def versions(connection: Connection, *conditions: ColumnElement[bool]) -> list[VersionRow]:
    """Oldest first."""
    return read(connection, VersionRow, EVERY_VERSION.where(*conditions).order_by(VERSIONS.c.id))


def attached(
    connection: Connection, kind: type[Value], table: Table, ids: Iterable[int]
) -> defaultdict[int, list[Value]]:
    """The rows of ``table`` that belong to each of these versions, in the order of its key."""
    query = select(table.c.version_id, *columns(kind, table)).order_by(*table.primary_key)
    found = defaultdict(list)
    for batch in batches(ids):
        for version, *values in connection.execute(query.where(table.c.version_id.in_(batch))):
            found[version].append(kind(*values))
    return found


def batches(values: Iterable[Value]) -> list[list[Value]]:
    """Only so many values fit in one statement."""
    listed = list(values)
    return [listed[start : start + _PER_QUERY] for start in range(0, len(listed), _PER_QUERY)]


def add(connection: Connection, table: Table, /, **values: object) -> Any:
    """Returns the first part of the new row's key."""
    key = connection.execute(table.insert(), values).inserted_primary_key
    return key and key[0]


def add_all(connection: Connection, table: Table, rows: Iterable[Json]) -> None:
    if listed := list(rows):  # SQLAlchemy takes an empty list for one row of defaults.
        connection.execute(table.insert(), listed)


def put(connection: Connection, table: Table, /, **values: object) -> None:
    """Add a row, or change the one with that key. The writers' lock makes the two steps safe."""
    same = (column == values[column.name] for column in table.primary_key)
    if not connection.execute(table.update().where(*same).values(values)).rowcount:
        add(connection, table, **values)

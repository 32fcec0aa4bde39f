"""The schema. Every change here needs a revision in adapterctl/migrations.

It is SQLAlchemy's Core, since importing the ORM would add a third to a short command's time.
"""

import json
from datetime import UTC, datetime
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy import BigInteger, Column, DateTime, ForeignKey, Integer, Table, Text, TypeDecorator

from adapterctl.registry import authors


class JsonText(TypeDecorator[Any]):
    """JSON kept as text. PostgreSQL's own type refuses Infinity, which some configs hold."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: object) -> str:
        return json.dumps(value)

    def process_result_value(self, value: str | None, dialect: object) -> Any:
        return None if value is None else json.loads(value)


class UtcTime(TypeDecorator[str]):
    """A time that Python sees as ISO 8601 text, and the database as a timestamp in UTC."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: object) -> datetime:
        return datetime.fromisoformat(str(value)).astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: object) -> str | None:
        return value.isoformat(timespec="seconds") + "Z" if value else None


# Named constraints, so that a later revision can drop one on either database.
metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)

_key, _required = partial(Column, primary_key=True), partial(Column, nullable=False)


def _of_version(**options: Any) -> Column[int]:
    return _required("version_id", ForeignKey("versions.id", ondelete="CASCADE"), **options)


def _signed() -> list[Column[str]]:
    """Who made a row, and when."""
    return [
        _required("author", Text, default=authors.current),
        _required("time", UtcTime, default=lambda: datetime.now(UTC).isoformat()),
    ]


def _about() -> list[Column[str]]:
    """What was scored, as a `results.Subject`. No name comes into it."""
    rest = (_required(name, Text) for name in ("base", "behaviour", "quantisation"))
    return [Column("adapter", Text), *rest]


SETTINGS = Table("settings", metadata, _key("key", Text), _required("value", Text))

# A name outlives its versions, so that no number is used twice.
NAMES = Table("names", metadata, _key("name", Text), _required("last_number", Integer))

BASES = Table(
    "bases",
    metadata,
    _key("key", Text),
    Column("fingerprint", Text, index=True),
    Column("repository", Text),
    Column("revision", Text),
    Column("path", Text),
    _required("behaviour", Text),  # From `bases.behaviour_of`.
    _required("config", JsonText),
    _required("hashes", JsonText),
    _required("tensors", JsonText),
    _required("tokenizer", JsonText, server_default="{}"),
)

VERSIONS = Table(
    "versions",
    metadata,
    _key("id", Integer),
    _required("name", ForeignKey("names.name")),
    _required("number", Integer),
    _required("digest", Text, index=True),
    _required("base_key", ForeignKey("bases.key"), index=True),
    _required("training", JsonText),  # As adapterctl.json has it; empty when that is unknown.
    _required("quantisation", Text),  # The same in one word.
    _required("method", Text),
    Column("task", Text),
    Column("rank", Integer),
    Column("alpha", sa.Double),
    _required("targets", JsonText),
    _required("parameters", BigInteger),
    _required("parents", JsonText),  # By digest, since a parent may be removed or lie elsewhere.
    Column("origin", Text),
    *_signed(),
    sa.UniqueConstraint("name", "number"),
)

FILES = Table(
    "files",
    metadata,
    _of_version(primary_key=True),
    _key("name", Text),
    _required("sha256", Text, index=True),
    _required("size", BigInteger),
)

SIZES = Table(
    "sizes",
    metadata,
    _of_version(primary_key=True),
    _required("norms", sa.LargeBinary),  # JSON, compressed with zlib.
)

TAGS = Table(
    "tags",
    metadata,
    _of_version(primary_key=True),
    _key("key", Text, index=True),
    _required("value", Text),
)

NOTES = Table(
    "notes",
    metadata,
    _key("id", Integer),
    _of_version(index=True),
    _required("text", Text),
    *_signed(),
)

EXPORTS = Table(
    "exports",
    metadata,
    _key("id", Integer),
    _of_version(index=True),
    _required("command", Text),
    _required("destination", Text),
    _required("receipt", JsonText),
    *_signed(),
)

ALIASES = Table(
    "aliases",
    metadata,
    _key("name", ForeignKey("names.name")),
    _key("alias", Text),
    _required("version_id", ForeignKey("versions.id"), index=True),
)

# The versions that an alias has left, as a stack. A rollback takes from its top.
EARLIER_HOLDERS = Table(
    "earlier_holders",
    metadata,
    _key("id", Integer),
    _required("name", Text),
    _required("alias", Text),
    _of_version(index=True),
    sa.Index(None, "name", "alias"),
)

RESULTS = Table(
    "results",
    metadata,
    _key("id", Integer),
    _required("key", Text, unique=True),
    _required("task", Text),
    _required("source", Text),
    _required("imported", sa.Boolean),
    Column("items", Integer),
    Column("scores", sa.LargeBinary),
    *_about(),
    *_signed(),
    sa.Index(None, "adapter", "task"),
)

METRICS = Table(
    "metrics",
    metadata,
    _key("result_id", ForeignKey("results.id", ondelete="CASCADE")),
    _key("name", Text),
    _required("value", sa.Double),
)

# Triggers refuse to update or delete these.
EVENTS = Table(
    "events",
    metadata,
    _key("id", Integer),
    Column("name", Text, index=True),  # None when it concerns every name.
    Column("number", Integer),
    _required("action", Text),
    _required("details", JsonText),
    *_signed(),
)

SUITES = Table(
    "suites",
    metadata,
    _key("digest", Text),
    _required("name", Text),
    _required("archive", sa.LargeBinary),  # A ZIP of its settings and data.
)

PROTECTIONS = Table(
    "protections",
    metadata,
    _key("name", Text),  # Empty for every name.
    _key("alias", Text),
    # None for the general suite, as the running release has it.
    Column("suite_digest", ForeignKey("suites.digest")),
)

VERDICTS = Table(
    "verdicts",
    metadata,
    _key("id", Integer),
    _required("suite", Text),
    _required("suite_digest", Text),
    _required("verdict", Text),
    Column("against", Text),  # The release that it was compared with too.
    _required("report", JsonText),
    *_about(),
    *_signed(),
    sa.Index(None, "adapter"),
)

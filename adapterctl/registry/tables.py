"""The schema. Every change here needs a revision in adapterctl/migrations."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any

from sqlalchemy import (
    BigInteger,
    DateTime,
    Double,
    ForeignKey,
    Index,
    MetaData,
    Text,
    TypeDecorator,
    UniqueConstraint,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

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


Id = Annotated[int, mapped_column(primary_key=True)]
Key = Annotated[str, mapped_column(primary_key=True)]
Document = Annotated[Any, mapped_column(JsonText, nullable=False)]
OfVersion = Annotated[int, mapped_column(ForeignKey("versions.id", ondelete="CASCADE"))]


class Row(DeclarativeBase):
    # Named constraints, so that a later revision can drop one on either database.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map = {str: Text, float: Double}  # noqa: RUF012


class Signed:
    """Who made a row, and when."""

    author: Mapped[str] = mapped_column(default=authors.current)
    time: Mapped[str] = mapped_column(UtcTime, default=lambda: datetime.now(UTC).isoformat())


class About:
    """What was scored: an adapter on a base, as it was quantised. No name comes into it."""

    adapter: Mapped[str | None]  # Its digest; None for the base alone.
    base: Mapped[str]  # Its fingerprint; its key until that is known.
    behaviour: Mapped[str]  # The base's.
    quantisation: Mapped[str]


class SettingRow(Row):
    __tablename__ = "settings"

    key: Mapped[Key]
    value: Mapped[str]


class NameRow(Row):
    """It outlives its versions, so that no number is used twice."""

    __tablename__ = "names"

    name: Mapped[Key]
    last_number: Mapped[int]


class BaseRow(Row):
    __tablename__ = "bases"

    key: Mapped[Key]
    fingerprint: Mapped[str | None] = mapped_column(index=True)
    repository: Mapped[str | None]
    revision: Mapped[str | None]
    path: Mapped[str | None]
    behaviour: Mapped[str]  # From `bases.behaviour_of`.
    config: Mapped[Document] = mapped_column(deferred=True, deferred_group="content")
    hashes: Mapped[Document] = mapped_column(deferred=True, deferred_group="content")
    tensors: Mapped[Document] = mapped_column(deferred=True, deferred_group="content")
    tokenizer: Mapped[Document] = mapped_column(
        deferred=True, deferred_group="content", server_default="{}"
    )


class VersionRow(Signed, Row):
    __tablename__ = "versions"
    __table_args__ = (UniqueConstraint("name", "number"),)

    id: Mapped[Id]
    name: Mapped[str] = mapped_column(ForeignKey("names.name"))
    number: Mapped[int]
    digest: Mapped[str] = mapped_column(index=True)
    base_key: Mapped[str] = mapped_column(ForeignKey("bases.key"), index=True)
    training: Mapped[Document]  # As adapterctl.json has it; empty when that is unknown.
    quantisation: Mapped[str]  # The same in one word, as `About` has it.
    method: Mapped[str]
    task: Mapped[str | None]
    rank: Mapped[int | None]
    alpha: Mapped[float | None]
    targets: Mapped[Document]
    parameters: Mapped[int] = mapped_column(BigInteger)
    parents: Mapped[Document]  # By digest, since a parent may be removed or lie elsewhere.
    origin: Mapped[str | None]

    base: Mapped[BaseRow] = relationship(lazy="joined", innerjoin=True)

    @property
    def label(self) -> str:
        return f"{self.name}:{self.number}"


class FileRow(Row):
    __tablename__ = "files"

    version_id: Mapped[OfVersion] = mapped_column(primary_key=True)
    name: Mapped[Key]
    sha256: Mapped[str] = mapped_column(index=True)
    size: Mapped[int] = mapped_column(BigInteger)


class SizesRow(Row):
    __tablename__ = "sizes"

    version_id: Mapped[OfVersion] = mapped_column(primary_key=True)
    norms: Mapped[bytes]  # JSON, compressed with zlib.


class TagRow(Row):
    __tablename__ = "tags"

    version_id: Mapped[OfVersion] = mapped_column(primary_key=True)
    key: Mapped[Key] = mapped_column(index=True)
    value: Mapped[str]


class NoteRow(Signed, Row):
    __tablename__ = "notes"

    id: Mapped[Id]
    version_id: Mapped[OfVersion] = mapped_column(index=True)
    text: Mapped[str]


class ExportRow(Signed, Row):
    __tablename__ = "exports"

    id: Mapped[Id]
    version_id: Mapped[OfVersion] = mapped_column(index=True)
    command: Mapped[str]
    destination: Mapped[str]
    receipt: Mapped[Document]


class AliasRow(Row):
    __tablename__ = "aliases"

    name: Mapped[Key] = mapped_column(ForeignKey("names.name"))
    alias: Mapped[Key]
    version_id: Mapped[int] = mapped_column(ForeignKey("versions.id"), index=True)


class EarlierHolderRow(Row):
    """The versions that an alias has left, as a stack. A rollback takes from its top."""

    __tablename__ = "earlier_holders"
    __table_args__ = (Index(None, "name", "alias"),)

    id: Mapped[Id]
    name: Mapped[str]
    alias: Mapped[str]
    version_id: Mapped[OfVersion] = mapped_column(index=True)


class ResultRow(About, Signed, Row):
    __tablename__ = "results"
    __table_args__ = (Index(None, "adapter", "task"),)

    id: Mapped[Id]
    key: Mapped[str] = mapped_column(unique=True)
    task: Mapped[str]
    source: Mapped[str]
    imported: Mapped[bool]
    items: Mapped[int | None]
    scores: Mapped[bytes | None] = mapped_column(deferred=True)


class MetricRow(Row):
    __tablename__ = "metrics"

    result_id: Mapped[int] = mapped_column(
        ForeignKey("results.id", ondelete="CASCADE"), primary_key=True
    )
    name: Mapped[Key]
    value: Mapped[float]


class EventRow(Signed, Row):
    """Triggers refuse to update or delete these."""

    __tablename__ = "events"

    id: Mapped[Id]
    name: Mapped[str | None] = mapped_column(index=True)  # None when it concerns every name.
    number: Mapped[int | None]
    action: Mapped[str]
    details: Mapped[Document]


class SuiteRow(Row):
    __tablename__ = "suites"

    digest: Mapped[Key]
    name: Mapped[str]
    archive: Mapped[bytes] = mapped_column(deferred=True)  # A ZIP of its settings and data.


class ProtectionRow(Row):
    __tablename__ = "protections"

    name: Mapped[Key]  # Empty for every name.
    alias: Mapped[Key]
    # None for the general suite, as the running release has it.
    suite_digest: Mapped[str | None] = mapped_column(ForeignKey("suites.digest"))

    suite: Mapped[SuiteRow | None] = relationship()


class VerdictRow(About, Signed, Row):
    __tablename__ = "verdicts"
    __table_args__ = (Index(None, "adapter"),)

    id: Mapped[Id]
    suite: Mapped[str]
    suite_digest: Mapped[str]
    verdict: Mapped[str]
    against: Mapped[str | None]  # The release that it was compared with too.
    report: Mapped[Document] = mapped_column(deferred=True)

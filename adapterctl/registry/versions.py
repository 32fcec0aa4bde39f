"""Find, add, annotate and remove versions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches

from sqlalchemy import delete, select, tuple_
from sqlalchemy.orm import Session, selectinload

from adapterctl.documents import Json
from adapterctl.errors import InputError, some
from adapterctl.registry import bases, history, results
from adapterctl.registry.bases import Pin
from adapterctl.registry.references import Reference
from adapterctl.registry.tables import (
    AliasRow,
    ExportRow,
    FileRow,
    NameRow,
    NoteRow,
    TagRow,
    VersionRow,
)
from adapterctl.registry.values import File, Parent

_PER_QUERY = 500


@dataclass(frozen=True, slots=True, kw_only=True)
class Draft:
    """A version but for its name, number and files."""

    digest: str
    pin: Pin
    training: Json
    method: str
    task: str | None
    rank: int | None
    alpha: float | None
    targets: list[str]
    parameters: int
    parents: list[Parent] = field(default_factory=list)
    origin: str | None = None


def has_name(session: Session, name: str) -> bool:
    return session.scalar(select(VersionRow.id).filter_by(name=name).limit(1)) is not None


def require_name(session: Session, name: str) -> None:
    if session.get(NameRow, name) is None:
        close = get_close_matches(name, session.scalars(select(NameRow.name)).all(), n=1)
        hint = f"The nearest is {close[0]}." if close else "`adapterctl list` shows what it has."
        raise InputError(f"The registry has no adapter named {name}.", hint=hint)


def resolve(session: Session, reference: Reference) -> VersionRow:
    name = reference.name
    query = select(VersionRow).filter_by(name=name).order_by(VersionRow.number.desc()).limit(1)
    if reference.alias is not None:
        holder = select(AliasRow.version_id).filter_by(name=name, alias=reference.alias)
        query = select(VersionRow).where(VersionRow.id == holder.scalar_subquery())
    elif reference.number is not None:
        query = query.filter_by(number=reference.number)
    if row := session.scalar(query):
        return row
    require_name(session, name)
    if reference.alias is not None:
        known = sorted(session.scalars(select(AliasRow.alias).filter_by(name=name)))
        hint = f"It has {some(known, 10)}." if known else "`adapterctl promote` sets one."
        raise InputError(f"{name} has no alias {reference.alias}.", hint=hint)
    last = session.get_one(NameRow, name).last_number
    if reference.number is None or 0 < reference.number <= last:
        raise InputError(f"{reference} was removed.", hint=f"See `adapterctl log {name}`.")
    raise InputError(f"There is no {reference}. Its numbers go from 1 to {last}.")


def resolve_all(session: Session, references: Sequence[Reference]) -> list[VersionRow]:
    """Those that are given by number are found in a few queries."""
    keys = [(found.name, found.number) for found in references if found.number is not None]
    # A join would have the base's documents parsed again for each version.
    query = select(VersionRow).options(selectinload(VersionRow.base))
    known: dict[tuple[str, int | None], VersionRow] = {}
    for start in range(0, len(keys), _PER_QUERY):
        wanted = tuple_(VersionRow.name, VersionRow.number).in_(keys[start : start + _PER_QUERY])
        names = VersionRow.name.in_({name for name, _ in keys[start : start + _PER_QUERY]})
        known |= {(r.name, r.number): r for r in session.scalars(query.where(names, wanted))}
    return [known.get((r.name, r.number)) or resolve(session, r) for r in references]


def with_digest(session: Session, digest: str, name: str | None = None) -> list[VersionRow]:
    query = select(VersionRow).filter_by(digest=digest).order_by(VersionRow.id)
    return [row for row in session.scalars(query) if name in (None, row.name)]


def twin(session: Session, name: str, draft: Draft) -> VersionRow | None:
    """The version of this name with the same adapter, base and quantisation."""
    for row in with_digest(session, draft.digest, name):
        pin = bases.pin_of(row.base)
        same_base = pin.is_same_as(draft.pin) and not pin.tokenizer_conflicts(draft.pin.tokenizer)
        if same_base and row.quantisation == results.quantisation_of(draft.training):
            return row
    return None


def insert(session: Session, name: str, draft: Draft, files: Collection[File]) -> VersionRow:
    if (counter := session.get(NameRow, name)) is None:
        session.add(counter := NameRow(name=name, last_number=0))
    counter.last_number += 1
    row = VersionRow(
        name=name,
        number=counter.last_number,
        digest=draft.digest,
        base=bases.save(session, draft.pin),
        training=draft.training,
        quantisation=results.quantisation_of(draft.training),
        method=draft.method,
        task=draft.task,
        rank=draft.rank,
        alpha=draft.alpha,
        targets=draft.targets,
        parameters=draft.parameters,
        parents=list(map(asdict, draft.parents)),
        origin=draft.origin,
    )
    session.flush()  # The name first.
    session.add(row)
    session.flush()
    session.add_all(FileRow(version_id=row.id, **asdict(file)) for file in files)
    origin = {"origin": draft.origin} if draft.origin else {}
    history.record(session, row, "add", digest=draft.digest, **origin)
    return row


def draft_of(row: VersionRow) -> Draft:
    return Draft(
        digest=row.digest,
        pin=bases.pin_of(row.base),
        training=row.training,
        method=row.method,
        task=row.task,
        rank=row.rank,
        alpha=row.alpha,
        targets=row.targets,
        parameters=row.parameters,
        parents=[Parent(**parent) for parent in row.parents],
        origin=row.origin,
    )


def files_of(session: Session, row: VersionRow) -> list[File]:
    return files_of_each(session, [row])[0]


def files_of_each(session: Session, rows: Sequence[VersionRow]) -> list[list[File]]:
    found: dict[int, list[File]] = {row.id: [] for row in rows}
    query, ids = select(FileRow.version_id, FileRow.name, FileRow.sha256, FileRow.size), list(found)
    for start in range(0, len(ids), _PER_QUERY):
        wanted = FileRow.version_id.in_(ids[start : start + _PER_QUERY])
        for version, name, sha256, size in session.execute(query.where(wanted)):
            found[version].append(File(name, sha256, size))
    return [sorted(found[row.id], key=lambda file: file.name) for row in rows]


def annotate(
    session: Session,
    row: VersionRow,
    tags: Mapping[str, str],
    note: str | None,
    removed: Collection[str] = (),
) -> None:
    held = {tag.key: tag for tag in session.scalars(select(TagRow).filter_by(version_id=row.id))}
    if absent := [key for key in removed if key not in held]:
        raise InputError(f"{row.label} has no tag {some(absent)}.")
    changes: dict[str, str | None] = dict.fromkeys(removed)
    session.execute(delete(TagRow).filter_by(version_id=row.id).where(TagRow.key.in_(removed)))
    for key, value in tags.items():
        if key not in held or held[key].value != value:
            session.merge(TagRow(version_id=row.id, key=key, value=value))
            changes[key] = value
    if changes:
        history.record(session, row, "tag", tags=changes)
    last = select(NoteRow.text).filter_by(version_id=row.id).order_by(NoteRow.id.desc()).limit(1)
    if note and note != session.scalar(last):  # A job that is run again says nothing new.
        session.add(NoteRow(version_id=row.id, text=note))
        history.record(session, row, "note", text=note)


def record_export(
    session: Session, row: VersionRow, command: str, destination: str, receipt: Json
) -> None:
    export = ExportRow(version_id=row.id, command=command, destination=destination, receipt=receipt)
    session.add(export)
    history.record(session, row, command, destination=destination)


def remove(session: Session, row: VersionRow) -> None:
    """Its files, tags, notes and receipts go with it. Its blobs stay until `gc`."""
    history.record(session, row, "rm", digest=row.digest)
    session.delete(row)

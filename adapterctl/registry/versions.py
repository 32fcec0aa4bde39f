"""Find, add, annotate and remove versions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches

from sqlalchemy import Connection, select, tuple_

from adapterctl.documents import Json
from adapterctl.errors import InputError, some
from adapterctl.registry import bases, history, results, rows
from adapterctl.registry.bases import Pin
from adapterctl.registry.references import Reference
from adapterctl.registry.rows import VersionRow
from adapterctl.registry.tables import ALIASES, EXPORTS, FILES, NAMES, NOTES, TAGS, VERSIONS
from adapterctl.registry.values import File, Parent

_AS_THEY_ARE = (
    "digest",
    "training",
    "method",
    "task",
    "rank",
    "alpha",
    "targets",
    "parameters",
    "origin",
)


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


def has_name(connection: Connection, name: str) -> bool:
    return connection.scalar(select(VERSIONS.c.id).filter_by(name=name).limit(1)) is not None


def _last_number(connection: Connection, name: str) -> int:
    return connection.scalar(select(NAMES.c.last_number).filter_by(name=name)) or 0


def require_name(connection: Connection, name: str) -> None:
    if not _last_number(connection, name):
        close = get_close_matches(name, connection.scalars(select(NAMES.c.name)).all(), n=1)
        hint = f"The nearest is {close[0]}." if close else "`adapterctl list` shows what it has."
        raise InputError(f"The registry has no adapter named {name}.", hint=hint)


def find(connection: Connection, reference: Reference) -> VersionRow | None:
    name = reference.name
    if reference.alias is not None:
        holder = select(ALIASES.c.version_id).filter_by(name=name, alias=reference.alias)
        query = rows.EVERY_VERSION.where(VERSIONS.c.id == holder.scalar_subquery())
    else:
        query = rows.EVERY_VERSION.where(VERSIONS.c.name == name).order_by(VERSIONS.c.number.desc())
        if reference.number is not None:
            query = query.where(VERSIONS.c.number == reference.number)
    return next(iter(rows.read(connection, VersionRow, query.limit(1))), None)


def resolve(connection: Connection, reference: Reference) -> VersionRow:
    if row := find(connection, reference):
        return row
    require_name(connection, name := reference.name)
    if reference.alias is not None:
        known = sorted(connection.scalars(select(ALIASES.c.alias).filter_by(name=name)))
        hint = f"It has {some(known, 10)}." if known else "`adapterctl promote` sets one."
        raise InputError(f"{name} has no alias {reference.alias}.", hint=hint)
    last = _last_number(connection, name)
    if reference.number is None or 0 < reference.number <= last:
        raise InputError(f"{reference} was removed.", hint=f"See `adapterctl log {name}`.")
    raise InputError(f"There is no {reference}. Its numbers go from 1 to {last}.")


def resolve_all(connection: Connection, references: Sequence[Reference]) -> list[VersionRow]:
    """Those that are given by number are found in a few queries."""
    known: dict[tuple[str, int | None], VersionRow] = {}
    for keys in rows.batches((r.name, r.number) for r in references if r.number is not None):
        wanted = tuple_(VERSIONS.c.name, VERSIONS.c.number).in_(keys)
        names = VERSIONS.c.name.in_({name for name, _ in keys})  # So that SQLite uses its index.
        known |= {(row.name, row.number): row for row in rows.versions(connection, names, wanted)}
    return [known.get((r.name, r.number)) or resolve(connection, r) for r in references]


def with_digest(connection: Connection, digest: str, name: str | None = None) -> list[VersionRow]:
    found = rows.versions(connection, VERSIONS.c.digest == digest)
    return [row for row in found if name in (None, row.name)]


def twin(connection: Connection, name: str, draft: Draft) -> VersionRow | None:
    """The version of this name with the same adapter, base and quantisation."""
    for row in with_digest(connection, draft.digest, name):
        pin = bases.pin_of(connection, row)
        same_base = pin.is_same_as(draft.pin) and not pin.tokenizer_conflicts(draft.pin.tokenizer)
        if same_base and row.quantisation == results.quantisation_of(draft.training):
            return row
    return None


def insert(connection: Connection, name: str, draft: Draft, files: Collection[File]) -> VersionRow:
    number = _last_number(connection, name) + 1
    rows.put(connection, NAMES, name=name, last_number=number)
    bases.save(connection, draft.pin)
    rows.add(
        connection,
        VERSIONS,
        name=name,
        number=number,
        base_key=draft.pin.key,
        quantisation=results.quantisation_of(draft.training),
        parents=list(map(asdict, draft.parents)),
        **{field: getattr(draft, field) for field in _AS_THEY_ARE},
    )
    row = resolve(connection, Reference(name, number))
    rows.add_all(connection, FILES, ({"version_id": row.id} | asdict(file) for file in files))
    origin = {"origin": draft.origin} if draft.origin else {}
    history.record(connection, row, "add", digest=draft.digest, **origin)
    return row


def drafts_of(connection: Connection, found: Sequence[VersionRow]) -> list[Draft]:
    """Each base is read once, however many versions it has."""
    examples = {row.base_key: row for row in found}
    pins = {key: bases.pin_of(connection, row) for key, row in examples.items()}
    return [
        Draft(
            pin=pins[row.base_key],
            parents=[Parent(**parent) for parent in row.parents],
            **{field: getattr(row, field) for field in _AS_THEY_ARE},
        )
        for row in found
    ]


def files_of(connection: Connection, row: VersionRow) -> list[File]:
    return files_of_each(connection, [row])[0]


def files_of_each(connection: Connection, found: Sequence[VersionRow]) -> list[list[File]]:
    files = rows.attached(connection, File, FILES, {row.id for row in found})
    # PostgreSQL would sort them by its locale.
    return [sorted(files[row.id], key=lambda file: file.name) for row in found]


def annotate(
    connection: Connection,
    row: VersionRow,
    tags: Mapping[str, str],
    note: str | None,
    removed: Collection[str] = (),
) -> None:
    own = select(TAGS.c.key, TAGS.c.value).filter_by(version_id=row.id)
    held = dict(connection.execute(own).all())
    if absent := [key for key in removed if key not in held]:
        raise InputError(f"{row.label} has no tag {some(absent)}.")
    changed = {key: value for key, value in tags.items() if held.get(key) != value}
    for keys in rows.batches(held.keys() & {*removed, *changed}):
        connection.execute(TAGS.delete().filter_by(version_id=row.id).where(TAGS.c.key.in_(keys)))
    added = ({"version_id": row.id, "key": key, "value": value} for key, value in changed.items())
    rows.add_all(connection, TAGS, added)
    if changed or removed:
        history.record(connection, row, "tag", tags=dict.fromkeys(removed) | changed)
    last = select(NOTES.c.text).filter_by(version_id=row.id).order_by(NOTES.c.id.desc()).limit(1)
    if note and note != connection.scalar(last):  # A job that is run again says nothing new.
        rows.add(connection, NOTES, version_id=row.id, text=note)
        history.record(connection, row, "note", text=note)


def record_export(
    connection: Connection, row: VersionRow, command: str, destination: str, receipt: Json
) -> None:
    export = {"command": command, "destination": destination, "receipt": receipt}
    rows.add(connection, EXPORTS, version_id=row.id, **export)
    history.record(connection, row, command, destination=destination)


def remove(connection: Connection, row: VersionRow) -> None:
    """Its files, tags, notes and receipts go with it. Its blobs stay until `gc`."""
    history.record(connection, row, "rm", digest=row.digest)
    connection.execute(VERSIONS.delete().filter_by(id=row.id))

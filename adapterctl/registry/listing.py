"""Describe versions: many in a few queries, or one in full."""

import operator
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, Select, and_, exists, func, or_, select
from sqlalchemy.orm import Session, aliased

from adapterctl.errors import UsageError
from adapterctl.paths import expanded
from adapterctl.registry import results, verdicts, versions
from adapterctl.registry.tables import (
    AliasRow,
    BaseRow,
    ExportRow,
    MetricRow,
    NameRow,
    NoteRow,
    ResultRow,
    TagRow,
    VersionRow,
)
from adapterctl.registry.values import Base, Details, Export, Note, Parent, Result, Version

_CONDITION = re.compile(r"(?P<metric>.+?)\s*((?P<relation>[<>=!]+)\s*(?P<limit>[^<>=]*))?")
_RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
}
_ORDERS = {
    "name": VersionRow.name,
    "version": VersionRow.number,
    "time": VersionRow.id,
    "rank": VersionRow.rank,
    "alpha": VersionRow.alpha,
    "parameters": VersionRow.parameters,
}
# Of several results for a task, our own count before imported ones, and then the newest.
_BEST_RESULT_FIRST = (ResultRow.imported, ResultRow.id.desc())
_MOST_VALUES = 10_000
_NAMED = select(VersionRow.id).join(VersionRow.base)


@dataclass(frozen=True, slots=True)
class Query:
    name: str | None = None
    base: str | None = None
    tags: Mapping[str, str | None] = field(default_factory=dict)  # None matches any value.
    rank: int | None = None
    alias: str | None = None
    metrics: tuple[str, ...] = ()
    every_version: bool = False
    sort: str | None = None
    reverse: bool = False
    limit: int | None = None


def search(session: Session, query: Query) -> list[Version]:
    if query.name is not None:
        versions.require_name(session, query.name)
    conditions = _conditions(query)
    if not (conditions or query.every_version or "/" in (query.sort or "")):
        conditions = [_is_current()]
    chosen = _NAMED.where(*conditions).order_by(*_order(query)).limit(query.limit)
    return _describe(session, chosen)


def details(session: Session, row: VersionRow) -> Details:
    notes = select(NoteRow).filter_by(version_id=row.id).order_by(NoteRow.id)
    exports = select(ExportRow).filter_by(version_id=row.id).order_by(ExportRow.id)
    return Details(
        **vars(_describe(session, _NAMED.where(VersionRow.id == row.id))[0]),
        quantization=row.training.get("trained_on"),
        base_config=row.base.config,
        verdicts=verdicts.standing(session, row),
        notes=[Note(note.text, note.author, note.time) for note in session.scalars(notes)],
        files=versions.files_of(session, row),
        exports=[
            Export(found.command, found.destination, found.receipt, found.author, found.time)
            for found in session.scalars(exports)
        ],
    )


def completions(session: Session, typed: str, most: int) -> list[str]:
    """The references that start with ``typed``."""
    name, separator, _ = re.split(r"([:@])", typed + ":", maxsplit=1)
    found: Select[Any]
    if name == typed:
        name = separator = ""
        found = select(NameRow.name).where(NameRow.name.startswith(typed, autoescape=True))
        found = found.where(exists().where(VersionRow.name == NameRow.name)).order_by(NameRow.name)
    elif separator == "@":
        found = select(AliasRow.alias).filter_by(name=name).order_by(AliasRow.alias)
    else:
        found = select(VersionRow.number).filter_by(name=name).order_by(VersionRow.number.desc())
    candidates = (f"{name}{separator}{rest}" for rest in session.scalars(found))
    return [candidate for candidate in candidates if candidate.startswith(typed)][:most]


def _conditions(query: Query) -> list[ColumnElement[bool]]:
    found = [_metric_condition(text) for text in query.metrics]
    if query.name is not None:
        found.append(VersionRow.name == query.name)
    if query.rank is not None:
        found.append(VersionRow.rank == query.rank)
    if query.base is not None:
        found.append(_base_condition(query.base))
    if query.alias is not None:
        found.append(VersionRow.id.in_(select(AliasRow.version_id).filter_by(alias=query.alias)))
    for key, value in query.tags.items():
        tagged = select(TagRow.version_id).filter_by(key=key)
        found.append(VersionRow.id.in_(tagged if value is None else tagged.filter_by(value=value)))
    return found


def _is_current() -> ColumnElement[bool]:
    """The newest of each name, and the holders of aliases."""
    other = aliased(VersionRow)
    newest = select(other.id).where(other.name == NameRow.name).order_by(other.number.desc())
    each = select(newest.limit(1).scalar_subquery()).select_from(NameRow)
    return VersionRow.id.in_(each.union_all(select(AliasRow.version_id)))


def _base_condition(text: str) -> ColumnElement[bool]:
    """A Hub id, a folder, or a fingerprint's start; and any other base with the same weights."""
    repository, _, commit = text.removeprefix("hf://").partition("@")
    named = aliased(BaseRow)
    matches = or_(
        and_(
            func.lower(named.repository) == repository.lower(),
            named.revision.startswith(commit, autoescape=True),
        ),
        named.path == os.path.realpath(expanded(text)),
        named.fingerprint.startswith(text if len(text) >= 6 else "-", autoescape=True),
    )
    return or_(
        BaseRow.key.in_(select(named.key).where(matches)),
        BaseRow.fingerprint.in_(select(named.fingerprint).where(matches)),
    )


def _metric(text: str) -> ColumnElement[float]:
    task, slash, metric = text.rpartition("/")
    if not (task and slash and metric):
        raise UsageError(f"{text!r} is not a metric.", hint="Write TASK/METRIC, as in arc/acc.")
    result = select(ResultRow.id).where(results.concerns_version(ResultRow), ResultRow.task == task)
    best = result.order_by(*_BEST_RESULT_FIRST).limit(1).correlate(VersionRow, BaseRow)
    value = select(MetricRow.value).filter_by(name=metric)
    return value.where(MetricRow.result_id == best.scalar_subquery()).scalar_subquery()


def _metric_condition(text: str) -> ColumnElement[bool]:
    found = _CONDITION.fullmatch(text.strip())
    value = _metric(found["metric"] if found else text)
    if not (found and found["relation"]):
        return value.is_not(None)
    try:
        condition: ColumnElement[bool] = _RELATIONS[found["relation"]](value, float(found["limit"]))
    except (KeyError, ValueError):
        hint = f"End it with one of {' '.join(_RELATIONS)} and a number, as in arc/acc>=0.5."
        raise UsageError(f"{text!r} is not a test of a metric.", hint=hint) from None
    return condition


def _order(query: Query) -> list[Any]:
    keys: list[Any] = [VersionRow.name, VersionRow.number]
    if query.sort in _ORDERS:
        keys.insert(0, _ORDERS[query.sort])
    elif query.sort is not None and "/" in query.sort:
        keys.insert(0, _metric(query.sort))
    elif query.sort is not None:
        raise UsageError(
            f"Can't sort by {query.sort!r}.", hint=f"Choose {', '.join(_ORDERS)} or TASK/METRIC."
        )
    return [(key.desc() if query.reverse else key.asc()).nulls_last() for key in keys]


def _describe(session: Session, chosen: Select[int]) -> list[Version]:
    place = (BaseRow.fingerprint, BaseRow.repository, BaseRow.revision, BaseRow.path)
    # Plain rows, since making an object of each would take most of a long listing's time.
    rows = session.execute(chosen.with_only_columns(*VersionRow.__table__.columns, *place)).all()
    # A search may be slow to repeat, but only so many values fit in one statement.
    ids = [row.id for row in rows] if len(rows) <= _MOST_VALUES else select(chosen.subquery())
    aliases, tags = defaultdict(list), defaultdict[int, dict[str, str]](dict)
    for alias in session.scalars(select(AliasRow).where(AliasRow.version_id.in_(ids))):
        aliases[alias.version_id].append(alias.alias)
    tagged = select(TagRow.version_id, TagRow.key, TagRow.value).where(TagRow.version_id.in_(ids))
    for version_id, key, value in session.execute(tagged.order_by(TagRow.key)):
        tags[version_id][key] = value
    scored = _results(session, ids)
    return [
        Version(
            name=row.name,
            version=row.number,
            digest=row.digest,
            base=Base(*row[-len(place) :]),
            trained_on=_kind(row.training),
            method=row.method,
            task=row.task,
            rank=row.rank,
            alpha=row.alpha,
            targets=row.targets,
            parameters=row.parameters,
            author=row.author,
            time=row.time,
            parents=[Parent(**parent) for parent in row.parents],
            origin=row.origin,
            aliases=sorted(aliases.get(row.id, ())),
            tags=tags.get(row.id, {}),
            results=[result for _, result in sorted(scored.get(row.id, {}).items())],
        )
        for row in rows
    ]


def _kind(training: dict[str, Any]) -> str | None:
    return (training["trained_on"] or {"kind": "none"})["kind"] if training else None


def _results(session: Session, ids: list[int] | Select[Any]) -> dict[int, dict[str, Result]]:
    """For each version, the result that counts for each task."""
    result = (ResultRow.id, ResultRow.task, ResultRow.items, ResultRow.source, ResultRow.imported)
    query = (
        _NAMED.add_columns(MetricRow.name, MetricRow.value, *result)
        .join(ResultRow, results.concerns_version(ResultRow))
        .join(MetricRow, MetricRow.result_id == ResultRow.id)
        .where(VersionRow.id.in_(ids))
        .order_by(*_BEST_RESULT_FIRST, MetricRow.name)
    )
    found: dict[int, dict[str, Result]] = defaultdict(dict)
    counting: dict[tuple[int, str], int] = {}
    for version, metric, value, result_id, task, *rest in session.execute(query):
        if counting.setdefault((version, task), result_id) == result_id:
            found[version].setdefault(task, Result(task, {}, *rest)).metrics[metric] = value
    return found

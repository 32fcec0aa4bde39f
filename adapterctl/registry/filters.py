"""Turn a search's filters and order into SQL."""

import math
import operator
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, and_, func, or_, select

from adapterctl.errors import UsageError
from adapterctl.paths import expanded
from adapterctl.registry import references, results
from adapterctl.registry.tables import ALIASES, BASES, METRICS, NAMES, RESULTS, TAGS, VERSIONS

_RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
}
_ORDERS = {
    "name": VERSIONS.c.name,
    "version": VERSIONS.c.number,
    "time": VERSIONS.c.id,
    "rank": VERSIONS.c.rank,
    "alpha": VERSIONS.c.alpha,
    "parameters": VERSIONS.c.parameters,
}
_SHORTEST_FINGERPRINT = 6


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


def conditions(query: Query) -> list[ColumnElement[bool]]:
    found = [_metric_condition(text) for text in query.metrics]
    if query.name is not None:
        found.append(VERSIONS.c.name == query.name)
    if query.rank is not None:
        found.append(VERSIONS.c.rank == query.rank)
    if query.base is not None:
        found.append(_base_condition(references.check_text(query.base, "The base")))
    if query.alias is not None:
        held = select(ALIASES.c.version_id).filter_by(alias=references.check_alias(query.alias))
        found.append(VERSIONS.c.id.in_(held))
    for key, value in query.tags.items():
        tagged = select(TAGS.c.version_id).filter_by(key=references.check_tag_key(key))
        if value is not None:
            tagged = tagged.filter_by(value=references.check_text(str(value), f"The tag {key}"))
        found.append(VERSIONS.c.id.in_(tagged))
    if found or query.every_version or "/" in (query.sort or ""):
        return found
    return [_is_current()]


def order(query: Query) -> list[ColumnElement[Any]]:
    keys: list[ColumnElement[Any]] = [VERSIONS.c.name, VERSIONS.c.number]
    if query.sort in _ORDERS:
        keys.insert(0, _ORDERS[query.sort])
    elif query.sort is not None and "/" in query.sort:
        keys.insert(0, _metric(query.sort))
    elif query.sort is not None:
        raise UsageError(
            f"Can't sort by {query.sort!r}.", hint=f"Choose {', '.join(_ORDERS)} or TASK/METRIC."
        )
    return [(key.desc() if query.reverse else key.asc()).nulls_last() for key in keys]


def _is_current() -> ColumnElement[bool]:
    """The newest of each name, and the holders of aliases."""
    other = VERSIONS.alias()
    newest = select(other.c.id).where(other.c.name == NAMES.c.name).order_by(other.c.number.desc())
    each = select(newest.limit(1).scalar_subquery()).select_from(NAMES)
    return VERSIONS.c.id.in_(each.union_all(select(ALIASES.c.version_id)))


def _base_condition(text: str) -> ColumnElement[bool]:
    """A Hub id, a folder, or a fingerprint's start; and any other base with the same weights."""
    repository, _, commit = text.removeprefix("hf://").partition("@")
    named = BASES.alias().c
    start = text if len(text) >= _SHORTEST_FINGERPRINT else "-"
    matches = or_(
        and_(
            func.lower(named.repository) == repository.lower(),
            named.revision.startswith(commit, autoescape=True),
        ),
        named.path == os.path.realpath(expanded(text)),
        named.fingerprint.startswith(start, autoescape=True),
    )
    return or_(
        BASES.c.key.in_(select(named.key).where(matches)),
        BASES.c.fingerprint.in_(select(named.fingerprint).where(matches)),
    )


def _metric(text: str) -> ColumnElement[float]:
    task, slash, metric = references.check_text(text, "The metric").strip().rpartition("/")
    if not (task and slash and metric):
        raise UsageError(f"{text!r} is not a metric.", hint="Write TASK/METRIC, as in arc/acc.")
    result = select(RESULTS.c.id).where(results.concerns_version(RESULTS), RESULTS.c.task == task)
    best = result.order_by(*results.BEST_FIRST).limit(1).correlate(VERSIONS, BASES)
    value = select(METRICS.c.value).filter_by(name=metric)
    return value.where(METRICS.c.result_id == best.scalar_subquery()).scalar_subquery()


def _metric_condition(text: str) -> ColumnElement[bool]:
    task, slash, rest = text.rpartition("/")  # A task's name may hold anything.
    metric, *test = re.split(r"([<>=!]+)", rest, maxsplit=1)
    value = _metric(task + slash + metric)
    if not test:
        return value.is_not(None)
    try:
        relation, limit = _RELATIONS[test[0]], float(test[1])
    except (KeyError, ValueError):
        limit = math.nan
    if math.isnan(limit):
        hint = f"End it with one of {' '.join(_RELATIONS)} and a number, as in arc/acc>=0.5."
        raise UsageError(f"{text!r} is not a test of a metric.", hint=hint)
    condition: ColumnElement[bool] = relation(value, limit)
    return condition

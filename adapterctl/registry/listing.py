"""Describe versions: many in a few queries, or one in full."""

import functools
import json
import re
from sys import intern
from typing import Any

from sqlalchemy import Connection, Select, Text, exists, select, type_coerce

from adapterctl.garbage import uncollected
from adapterctl.registry import bases, filters, results, rows, verdicts, versions
from adapterctl.registry.rows import VersionRow
from adapterctl.registry.tables import (
    ALIASES,
    EXPORTS,
    METRICS,
    NAMES,
    NOTES,
    RESULTS,
    TAGS,
    VERSIONS,
)
from adapterctl.registry.values import Base, Details, Export, Note, Parent, Result, Version

EVERY = select(VERSIONS.c.id).select_from(rows.ON_BASES)

_MOST_VALUES = 10_000
_FACTS = (
    *VERSIONS.c["id", "name", "number", "digest", "method", "task", "rank", "alpha"],
    *VERSIONS.c["parameters", "author", "time", "origin"],
    # As text, since most versions have the same as others, and each is then parsed once.
    *(type_coerce(column, Text) for column in VERSIONS.c["training", "targets", "parents"]),
    *rows.PLACE,
)


def search(connection: Connection, query: filters.Query) -> list[Version]:
    if query.name is not None:
        versions.require_name(connection, query.name)
    chosen = EVERY.where(*filters.conditions(query)).order_by(*filters.order(query))
    with uncollected():
        return list(describe(connection, chosen.limit(query.limit)).values())


def details(connection: Connection, row: VersionRow) -> Details:
    return Details(
        **vars(describe(connection, EVERY.where(VERSIONS.c.id == row.id))[row.id]),
        quantization=row.training.get("trained_on"),
        base_config=bases.pin_of(connection, row).config,
        verdicts=verdicts.standing(connection, row),
        notes=rows.attached(connection, Note, NOTES, [row.id])[row.id],
        files=versions.files_of(connection, row),
        exports=rows.attached(connection, Export, EXPORTS, [row.id])[row.id],
    )


def completions(connection: Connection, typed: str, most: int) -> list[str]:
    """The references that start with ``typed``."""
    name, separator, _ = re.split(r"([:@])", typed + ":", maxsplit=1)
    if name == typed:
        name = separator = ""
        found = select(NAMES.c.name).where(NAMES.c.name.startswith(typed, autoescape=True))
        found = found.where(exists().where(VERSIONS.c.name == NAMES.c.name)).order_by(NAMES.c.name)
    elif separator == "@":
        found = select(ALIASES.c.alias).filter_by(name=name).order_by(ALIASES.c.alias)
    else:
        found = select(VERSIONS.c.number).filter_by(name=name).order_by(VERSIONS.c.number.desc())
    candidates = (f"{name}{separator}{rest}" for rest in connection.scalars(found))
    return [candidate for candidate in candidates if candidate.startswith(typed)][:most]


def describe(connection: Connection, chosen: Select[int]) -> dict[int, Version]:
    """By id, in the query's order. ``chosen`` is a narrowing of `EVERY`."""
    found = _bare(connection, chosen)
    # A search may be slow to repeat, but only so many values fit in one statement.
    ids = list(found) if len(found) <= _MOST_VALUES else select(chosen.subquery())
    held = select(*ALIASES.c["version_id", "alias"]).where(ALIASES.c.version_id.in_(ids))
    for version, alias in sorted(connection.execute(held)):
        found[version].aliases.append(alias)
    tagged = select(TAGS).where(TAGS.c.version_id.in_(ids)).order_by(*TAGS.primary_key)
    for version, key, value in connection.execute(tagged):
        found[version].tags[intern(key)] = value
    scored = (
        EVERY.add_columns(*RESULTS.c["id", "task", "items", "source", "imported"])
        .add_columns(*METRICS.c["name", "value"])
        .join(RESULTS, results.concerns_version(RESULTS))
        .join(METRICS, METRICS.c.result_id == RESULTS.c.id)
        .where(VERSIONS.c.id.in_(ids))
        .order_by(VERSIONS.c.id, RESULTS.c.task, *results.BEST_FIRST, METRICS.c.name)
    )
    current, counting = None, None  # Of a version's results for one task, the first counts.
    for version, result, task, items, source, imported, name, value in connection.execute(scored):
        if (version, task) != current:
            current, counting = (version, task), result
            found[version].results.append(Result(intern(task), {}, items, intern(source), imported))
        if result == counting:
            found[version].results[-1].metrics[intern(name)] = value
    return found


def _bare(connection: Connection, chosen: Select[int]) -> dict[int, Version]:
    """With no aliases, tags or results yet. What versions have in common is held once."""
    parsed, base = functools.lru_cache(json.loads), functools.cache(Base)
    return {
        key: Version(
            name=intern(name),
            version=number,
            digest=digest,
            base=base(*place),
            trained_on=_kind(parsed(training)),
            method=intern(method),
            task=task and intern(task),
            rank=rank,
            alpha=alpha,
            targets=list(parsed(targets)),
            parameters=parameters,
            author=intern(author),
            time=time,
            parents=[Parent(**parent) for parent in parsed(parents)],
            origin=origin,
            aliases=[],
            tags={},
            results=[],
        )
        for (
            key, name, number, digest, method, task, rank, alpha,
            parameters, author, time, origin, training, targets, parents, *place,
        ) in connection.execute(chosen.with_only_columns(*_FACTS))
    }  # fmt: skip


def _kind(training: dict[str, Any]) -> str | None:
    return (training["trained_on"] or {"kind": "none"})["kind"] if training else None

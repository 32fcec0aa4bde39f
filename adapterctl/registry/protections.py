"""Which suite an alias demands a pass under. A rule for one name comes before one for all."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

from sqlalchemy import Connection, select

from adapterctl.errors import InputError
from adapterctl.registry import history, rows
from adapterctl.registry.tables import PROTECTIONS, SUITES
from adapterctl.registry.values import Protection

GENERAL = "general"

_EVERY_NAME = ""
_EVERY = (
    select(*PROTECTIONS.c["name", "alias"], *SUITES.c["name", "digest"])
    .select_from(PROTECTIONS.outerjoin(SUITES))
    .order_by(PROTECTIONS.c.alias, PROTECTIONS.c.name)
)


def _described(name: str, alias: str, suite: str | None, digest: str | None) -> Protection:
    return Protection(name or None, alias, suite or GENERAL, digest)


def find(connection: Connection, name: str | None, alias: str) -> Protection | None:
    names = PROTECTIONS.c.name.in_([name or _EVERY_NAME, _EVERY_NAME])
    found = rows.read(connection, _described, _EVERY.where(names, PROTECTIONS.c.alias == alias))
    return found[-1] if found else None


def every(connection: Connection) -> list[Protection]:
    return rows.read(connection, _described, _EVERY)


def extract(connection: Connection, digest: str, folder: Path) -> None:
    archive = connection.execute(select(SUITES.c.archive).filter_by(digest=digest)).scalar_one()
    with zipfile.ZipFile(io.BytesIO(archive)) as file:
        file.extractall(folder)


def archive(files: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in files.items():
            file.writestr(name, content)
    return data.getvalue()


def protect(connection: Connection, rule: Protection, archive: bytes) -> None:
    name, alias, digest = rule.name, rule.alias, rule.suite_digest
    before = find(connection, name, alias)
    rows.put(connection, SUITES, digest=digest, name=rule.suite, archive=archive)
    rows.put(connection, PROTECTIONS, name=name or _EVERY_NAME, alias=alias, suite_digest=digest)
    if before != rule:
        found = {"suite": rule.suite, "suite_digest": digest, "previous": before and before.suite}
        history.record(connection, name, "protect", alias=alias, **found)


def unprotect(connection: Connection, name: str | None, alias: str) -> None:
    rule = find(connection, name, alias)
    if rule is None or rule.name != name:
        own = f"{name}@{alias} has no protection of its own."
        raise InputError(own if name else f"{alias} is not protected.")
    history.record(connection, name, "unprotect", alias=alias, previous=rule.suite)
    connection.execute(PROTECTIONS.delete().filter_by(name=name or _EVERY_NAME, alias=alias))

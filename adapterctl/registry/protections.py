"""Which suite an alias demands a pass under. A rule for one name comes before one for all."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from adapterctl.errors import InputError
from adapterctl.registry import history
from adapterctl.registry.tables import ProtectionRow, SuiteRow
from adapterctl.registry.values import Protection

GENERAL = "general"

_EVERY_NAME = ""


def _described(row: ProtectionRow) -> Protection:
    suite = row.suite.name if row.suite else GENERAL
    return Protection(row.name or None, row.alias, suite, row.suite_digest)


def find(session: Session, name: str | None, alias: str) -> Protection | None:
    rows = (session.get(ProtectionRow, (key, alias)) for key in (name or _EVERY_NAME, _EVERY_NAME))
    return next((_described(row) for row in rows if row), None)


def every(session: Session) -> list[Protection]:
    query = select(ProtectionRow).order_by(ProtectionRow.alias, ProtectionRow.name)
    return list(map(_described, session.scalars(query)))


def archive(files: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in files.items():
            file.writestr(name, content)
    return data.getvalue()


def extract(session: Session, digest: str, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(session.get_one(SuiteRow, digest).archive)) as file:
        file.extractall(folder)


def protect(session: Session, name: str | None, alias: str, suite: SuiteRow) -> None:
    before = find(session, name, alias)
    session.merge(suite)
    session.merge(ProtectionRow(name=name or _EVERY_NAME, alias=alias, suite_digest=suite.digest))
    if before != Protection(name, alias, suite.name, suite.digest):
        found = {"suite": suite.name, "suite_digest": suite.digest}
        history.record(
            session, name, "protect", alias=alias, **found, previous=before and before.suite
        )


def unprotect(session: Session, name: str | None, alias: str) -> None:
    row = session.get(ProtectionRow, (name or _EVERY_NAME, alias))
    if row is None:
        own = f"{name}@{alias} has no protection of its own."
        raise InputError(own if name else f"{alias} is not protected.")
    history.record(session, name, "unprotect", alias=alias, previous=_described(row).suite)
    session.delete(row)

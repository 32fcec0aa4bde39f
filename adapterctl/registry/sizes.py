"""The size of each module's update. `add` keeps them, so that a report reads no weights."""

import json
import zlib
from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from adapterctl.registry.tables import SizesRow, VersionRow

Norms = dict[str, float | None]


def put(session: Session, row: VersionRow, norms: Norms) -> None:
    short = {module: norm and float(f"{norm:.6g}") for module, norm in norms.items()}
    session.add(SizesRow(version_id=row.id, norms=zlib.compress(json.dumps(short).encode())))


def of_digests(session: Session, digests: Iterable[str]) -> dict[str, Norms]:
    query = select(VersionRow.digest, SizesRow.norms).join(SizesRow)
    found = session.execute(query.where(VersionRow.digest.in_(digests)))
    return {digest: json.loads(zlib.decompress(norms)) for digest, norms in found}

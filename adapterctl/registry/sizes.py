"""The size of each module's update. `add` keeps them, so that a report reads no weights."""

import json
import zlib
from collections.abc import Iterable

from sqlalchemy import Connection, select

from adapterctl.registry import rows
from adapterctl.registry.rows import VersionRow
from adapterctl.registry.tables import SIZES

Norms = dict[str, float | None]


def put(connection: Connection, row: VersionRow, norms: Norms) -> None:
    short = {module: norm and float(f"{norm:.6g}") for module, norm in norms.items()}
    rows.add(connection, SIZES, version_id=row.id, norms=zlib.compress(json.dumps(short).encode()))


def of_versions(connection: Connection, ids: Iterable[int]) -> dict[int, Norms]:
    found = connection.execute(select(SIZES).where(SIZES.c.version_id.in_(ids)))
    return {version: json.loads(zlib.decompress(norms)) for version, norms in found}

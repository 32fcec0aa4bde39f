from __future__ import annotations

from collections.abc import Iterator

import adapterctl
from adapterctl.cli.frame import table
from adapterctl.errors import count


def render(result: adapterctl.Export) -> Iterator[str]:
    trained = f", for a base in {result.trained_on}" if result.trained_on else ""
    yield f"Wrote {result.output} with {count(len(result.adapters), 'adapter')}{trained}."
    rows = [
        (a.adapter, ", ".join(a.names) or a.path, f"rank {a.rank}", a.dtype)
        for a in result.adapters
    ]
    yield from table(rows)
    yield from result.notes

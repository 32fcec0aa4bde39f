from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import adapterctl
from adapterctl.cli.frame import table
from adapterctl.errors import count


def render(result: adapterctl.Export) -> Iterator[str]:
    trained = f", for a base in {result.trained_on}" if result.trained_on else ""
    yield f"Wrote {result.output} with {count(len(result.adapters), 'adapter')}{trained}."
    rows = []
    for made in result.adapters:
        where = [] if made.path == "." else [", ".join(made.names) or made.path]
        rows.append((made.adapter, *where, f"rank {made.rank}", made.dtype))
    yield from table(rows)
    yield from result.notes
    if result.target == "vllm":
        yield f"Start it with {Path(result.output, 'start.sh')}."

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.frame import progress_bar, table, verb
from adapterctl.errors import size


def _render(result: adapterctl.UnmergeResult) -> Iterator[str]:
    what = "the dequantised base" if result.dequantized else "the base"
    yield f"Wrote {result.output}: {what}, bit for bit."
    yield from table([("fingerprint", result.fingerprint), ("undo", size(result.undo_bytes))])


@click.command("unmerge")
@click.argument("merged", metavar="DIR")
@options.output
@options.force
@options.threads
@verb(_render)
def command(**arguments: Any) -> adapterctl.UnmergeResult:
    """Restore a merged folder's base, bit for bit."""
    with progress_bar("Unmerging") as progress:
        return adapterctl.unmerge(progress=progress, **arguments)

from __future__ import annotations

from collections.abc import Iterator

import click

import adapterctl
from adapterctl.cli.frame import progress_bar, verb
from adapterctl.errors import count, size


def _render(result: adapterctl.Health) -> Iterator[str]:
    checked = f"{count(result.blobs_checked, 'blob')} ({size(result.bytes_checked)})"
    yield f"Checked the rows and {checked}: {count(len(result.problems), 'problem')}."
    if result.unused_blobs:
        yield f"`adapterctl gc` would delete {count(result.unused_blobs, 'unused blob')}."


@click.command("fsck")
@click.option("--quick", is_flag=True, help="Check the blobs' sizes, and not their hashes.")
@verb(_render)
def command(quick: bool) -> adapterctl.Health:
    """Check the registry's rows, and every stored file against its hash."""
    with progress_bar("Hashing") as progress:
        return adapterctl.Registry().fsck(quick=quick, progress=progress)

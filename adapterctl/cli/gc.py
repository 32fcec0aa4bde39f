from __future__ import annotations

from collections.abc import Iterator

import click

import adapterctl
from adapterctl.cli.frame import verb
from adapterctl.errors import count, size


def _render(result: adapterctl.Collected) -> Iterator[str]:
    did = "Would delete" if result.dry_run else "Deleted"
    yield f"{did} {count(result.blobs, 'blob')}, freeing {size(result.bytes)}."


@click.command("gc")
@click.option("--dry-run", is_flag=True, help="Count them; delete nothing.")
@verb(_render)
def command(dry_run: bool) -> adapterctl.Collected:
    """Delete the stored files that no version needs."""
    return adapterctl.Registry().gc(dry_run=dry_run)

from __future__ import annotations

from collections.abc import Iterator

import click

import adapterctl
from adapterctl.cli.frame import verb


def _render(result: adapterctl.Upgrade) -> Iterator[str]:
    if result.previous == result.revision:
        yield f"The schema is at {result.revision}, the newest that this release knows."
    else:
        yield f"Upgraded the schema from {result.previous} to {result.revision}."
    if result.backup:
        yield f"The database as it was is in {result.backup}."


@click.group("db")
def command() -> None:
    """Look after the registry's database."""


@command.command("upgrade")
@verb(_render)
def upgrade() -> adapterctl.Upgrade:
    """Bring the schema up to this release's."""
    return adapterctl.Registry().upgrade()

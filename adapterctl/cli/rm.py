from __future__ import annotations

from collections.abc import Iterator

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.frame import verb


def _render(result: adapterctl.Removed) -> Iterator[str]:
    yield f"Removed {result.name}:{result.version}. `adapterctl gc` frees its files."


@click.command("rm")
@options.reference
@verb(_render)
def command(reference: str) -> adapterctl.Removed:
    """Remove a version that no alias needs."""
    return adapterctl.Registry().rm(reference)

from __future__ import annotations

import click

import adapterctl
from adapterctl.cli import options, versions
from adapterctl.cli.frame import verb


@click.command("rollback")
@options.alias_reference
@verb(versions.moved)
def command(reference: str) -> adapterctl.Move:
    """Return an alias to the version that held it before."""
    return adapterctl.Registry().rollback(reference)

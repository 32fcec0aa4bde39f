from __future__ import annotations

import click

import adapterctl
from adapterctl.cli import options, versions
from adapterctl.cli.frame import verb


@click.command("unalias")
@options.alias_reference
@verb(versions.moved)
def command(reference: str) -> adapterctl.Move:
    """Drop an alias. Its versions stay."""
    return adapterctl.Registry().unalias(reference)

from __future__ import annotations

import click

import adapterctl
from adapterctl.cli import options, versions
from adapterctl.cli.frame import verb


@click.command("unalias")
@options.alias_reference
@click.option("--override", metavar="REASON", help="Drop a protected alias. The reason is logged.")
@verb(versions.moved)
def command(reference: str, override: str | None) -> adapterctl.Move:
    """Drop an alias. Its versions stay."""
    return adapterctl.Registry().unalias(reference, override=override)

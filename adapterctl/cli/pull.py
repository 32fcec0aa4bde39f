from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import options, versions
from adapterctl.cli.frame import verb


@click.command("pull")
@click.argument("repository", metavar="ORG/REPO[@REVISION]")
@options.optional_name
@click.option("--subfolder", metavar="PATH", help="Where in the repository the adapter lies.")
@options.base
@options.trained_on
@options.block_size
@options.double_quant
@options.tags
@options.note
@options.allow_base_mismatch
@verb(versions.added)
def command(**arguments: Any) -> adapterctl.Added:
    """Add an adapter from the Hub, pinned to its commit."""
    return adapterctl.Registry().pull(**arguments)

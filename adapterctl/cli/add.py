from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import completion, options, versions
from adapterctl.cli.frame import progress_bar, verb


@click.command("add")
@options.adapter
@click.argument("name", shell_complete=completion.references)
@options.base
@options.trained_on
@options.block_size
@options.double_quant
@options.tags
@options.note
@click.option(
    "--parent",
    "parents",
    multiple=True,
    metavar="ADAPTER",
    shell_complete=completion.adapters,
    help="An adapter that this one was made from. May be repeated.",
)
@options.allow_base_mismatch
@verb(versions.added)
def command(**arguments: Any) -> adapterctl.Added:
    """Check an adapter, and store it as the next version of NAME."""
    with progress_bar("Hashing the base") as progress:
        return adapterctl.Registry().add(progress=progress, **arguments)

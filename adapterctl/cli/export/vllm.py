from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import completion, options
from adapterctl.cli.export.results import render
from adapterctl.cli.frame import progress_bar, verb


@click.command("vllm")
@click.argument("adapters", nargs=-1, metavar="[ADAPTER]...", shell_complete=completion.adapters)
@options.output
@click.option("--alias", metavar="ALIAS", help="Take every version that holds this alias.")
@options.tags
@click.option("--stable-names", is_flag=True, help="Also serve each under its bare name.")
@click.option("--include-base", is_flag=True, help="Copy the base into the bundle.")
@click.option(
    "--with-probes",
    is_flag=True,
    help="Run each adapter now, so that `verify --server` and `deploy` need no base later.",
)
@click.option(
    "--max-loras",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many adapters a GPU holds at once. Default: up to 8. `plan serve` says what fits.",
)
@click.option(
    "--allow-mixed-templates",
    is_flag=True,
    help="Take adapters whose chat templates or end tokens differ. Clients must then apply those.",
)
@options.base_as_trained
@options.force
@options.trust_remote_code
@options.threads
@verb(render)
def command(**arguments: Any) -> adapterctl.Export:
    """Bundle adapters with a config for `vllm serve`.

    --alias and --tag choose versions from the registry; with --base, only those on that base.
    """
    with progress_bar("Bundling", in_bytes=False) as progress:
        return adapterctl.export_vllm(progress=progress, **arguments)

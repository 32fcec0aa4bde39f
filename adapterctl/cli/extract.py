from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import derived, options
from adapterctl.cli.frame import progress_bar, verb


@click.command("extract")
@click.argument("model")
@click.option("--base", required=True, metavar="MODEL", help="What MODEL was fine-tuned from.")
@derived.written
@options.allow_base_mismatch
@verb(derived.render)
def command(**arguments: Any) -> adapterctl.Derived:
    """Make a LoRA from a fully fine-tuned model.

    MODEL and the base are folders or Hub ids. Give --rank or --energy.
    """
    with progress_bar("Extracting") as progress:
        return adapterctl.extract(progress=progress, **arguments)

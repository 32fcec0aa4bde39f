from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import completion, derived, options
from adapterctl.cli.frame import verb


@click.command("combine")
@click.argument("adapters", nargs=-1, required=True, shell_complete=completion.adapters)
@options.weights
@click.option(
    "--method",
    type=click.Choice(["exact", "ties", "dare"]),
    default="exact",
    help="The weighted sum (the default), or one that prunes each update first.",
)
@click.option(
    "--density", type=float, metavar="SHARE", help="What ties or dare keeps. Default: 0.5."
)
@click.option("--seed", type=int, metavar="N", help="For dare. Default: 0.")
@click.option(
    "--tokenizer-from",
    type=int,
    metavar="N",
    help="Where their tokenizers or templates clash, keep those of the Nth adapter.",
)
@derived.written
@options.base_as_trained
@verb(derived.render)
def command(**arguments: Any) -> adapterctl.Derived:
    """Add adapters up into one.

    The sum is exact, with the ranks added, unless --rank or --energy compresses it.
    """
    return adapterctl.combine(**arguments)

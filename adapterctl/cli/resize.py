from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import derived, options
from adapterctl.cli.frame import verb


@click.command("resize")
@options.adapter
@derived.written
@options.base_as_trained
@verb(derived.render)
def command(**arguments: Any) -> adapterctl.Derived:
    """Write the nearest plain LoRA of a lower rank.

    Give --rank or --energy. It takes DoRA and IA3 too, and reads the base for those.
    """
    return adapterctl.resize(**arguments)

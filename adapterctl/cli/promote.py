from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import options, versions
from adapterctl.cli.frame import verb


@click.command("promote")
@options.reference
@click.argument("alias")
@verb(versions.moved)
def command(**arguments: Any) -> adapterctl.Move:
    """Point an alias, such as prod, at a version."""
    return adapterctl.Registry().promote(**arguments)

from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import options, versions
from adapterctl.cli.frame import verb


@click.command("promote")
@options.reference
@click.argument("alias")
@click.option("--run-gate", is_flag=True, help="Run the gate first, if the alias needs a pass.")
@options.trust_remote_code
@click.option("--override", metavar="REASON", help="Go ahead with no pass. The reason is logged.")
@verb(versions.moved)
def command(**arguments: Any) -> adapterctl.Move:
    """Point an alias, such as prod, at a version.

    A protected alias moves only to a version that has passed its suite.
    """
    return adapterctl.Registry().promote(**arguments)

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.frame import verb
from adapterctl.errors import some


def _render(result: adapterctl.Copy) -> Iterator[str]:
    yield f"Wrote {result.name}:{result.version} to {result.output}: {some(result.files, 12)}."


@click.command("get")
@options.reference
@options.output
@options.force
@verb(_render)
def command(**arguments: Any) -> adapterctl.Copy:
    """Copy a version's files into a folder."""
    return adapterctl.Registry().get(**arguments)

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import options, versions
from adapterctl.cli.frame import verb
from adapterctl.errors import count


def _render(version: adapterctl.Details) -> Iterator[str]:
    tags = versions.pairs(version.tags) or "no tags"
    yield f"{version.reference} has {tags}, and {count(len(version.notes), 'note')}."


@click.command("tag")
@options.reference
@click.argument("tags", nargs=-1, callback=options.pairs, metavar="[KEY=VALUE]...")
@click.option("--remove", multiple=True, metavar="KEY", help="A tag to remove. May be repeated.")
@options.note
@verb(_render)
def command(**arguments: Any) -> adapterctl.Details:
    """Set or remove a version's tags, or attach a note."""
    return adapterctl.Registry().tag(**arguments)

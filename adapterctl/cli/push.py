from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import completion, options
from adapterctl.cli.frame import table, verb
from adapterctl.errors import some


def _render(result: adapterctl.Pushed) -> Iterator[str]:
    yield f"Pushed to {result.repository}, which is {'private' if result.private else 'public'}."
    rows = {
        "commit": result.commit,
        "tag": result.tag,
        "files": some(result.files, 12),
        "deleted": some(result.deleted, 12),
    }
    yield from table([row for row in rows.items() if row[1]])
    yield from result.notes


@click.command("push")
@click.argument("source", metavar="REF", shell_complete=completion.adapters)
@click.argument("repository", metavar="ORG/REPO[@BRANCH]")
@click.option("--public", is_flag=True, help="Create a public repository, or push to one.")
@click.option(
    "--tag", metavar="NAME", help="The commit's tag. Default: v and the version's number."
)
@click.option("--with-undo", is_flag=True, help="Send a merged folder's adapter and undo data too.")
@options.base
@options.trained_on
@options.block_size
@options.double_quant
@options.allow_base_mismatch
@verb(_render)
def command(**arguments: Any) -> adapterctl.Pushed:
    """Publish an adapter or a merged folder to the Hub, in one commit."""
    return adapterctl.Registry().push(**arguments)

from __future__ import annotations

from collections.abc import Iterator

import click

import adapterctl
from adapterctl.cli.frame import table, verb


def _render(result: adapterctl.Setup) -> Iterator[str]:
    yield "Set up a registry." if result.is_new else "The registry is ready."
    yield from table([("database", result.database), ("store", result.store)])
    if click.get_current_context().params["db"]:
        yield "Commands use it where ADAPTERCTL_DB is set to that database's address."


@click.command("init")
@click.option(
    "--db", metavar="URL", help="postgresql://..., or an SQLite file. Default: ADAPTERCTL_DB."
)
@click.option("--store", metavar="URL", help="Where the files go: a folder, or s3://BUCKET/PREFIX.")
@click.option(
    "--claim", is_flag=True, help="The database has moved here, and no other uses its store."
)
@verb(_render)
def command(db: str | None, store: str | None, claim: bool) -> adapterctl.Setup:
    """Set up a shared registry. Your own needs no setting up."""
    return adapterctl.Registry(db).init(store, claim=claim)

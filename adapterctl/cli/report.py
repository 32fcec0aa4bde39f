from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.frame import progress_bar, verb
from adapterctl.errors import count


def _render(site: adapterctl.Site) -> Iterator[str]:
    held = f"{count(site.versions, 'version')} of {count(site.adapters, 'adapter')}"
    yield f"Wrote {count(site.pages, 'page')} for {held}. Open {site.index}"


@click.command("report")
@options.output
@options.force
@verb(_render)
def command(**arguments: Any) -> adapterctl.Site:
    """Write the registry as a static site.

    It opens from disk or as a CI artefact, and asks nothing of the network.
    """
    with progress_bar("Writing", in_bytes=False) as progress:
        return adapterctl.report(progress=progress, **arguments)

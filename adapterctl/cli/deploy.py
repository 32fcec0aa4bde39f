from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.frame import table, verb


def _render(result: adapterctl.Deployment) -> Iterator[str]:
    yield f"{result.server} serves {result.folder}."
    rows = {"loaded": result.loaded, "kept": result.kept, "unloaded": result.unloaded}
    yield from table([(what, ", ".join(names)) for what, names in rows.items() if names])


@click.command("deploy")
@click.argument("folder", metavar="DIR")
@click.option("--server", required=True, metavar="URL", help="A running vLLM server.")
@click.option("--replace", metavar="FILE", help="The lock file of the bundle to unload afterwards.")
@click.option("--server-path", metavar="DIR", help="Where the server sees DIR. Default: as here.")
@options.base
@options.device
@options.trust_remote_code
@options.threads
@verb(_render)
def command(**arguments: Any) -> adapterctl.Deployment:
    """Load a bundle into a running vLLM server, and prove it.

    If the server needs an API key, put it in VLLM_API_KEY.
    """
    return adapterctl.deploy(**arguments)

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.frame import verb
from adapterctl.cli.verify import render_server_check
from adapterctl.errors import some


def _render(result: adapterctl.Deployment | adapterctl.ServerCheck) -> Iterator[str]:
    if isinstance(result, adapterctl.ServerCheck):
        yield from render_server_check(result)
        yield "The server is as it was."
        return
    yield from render_server_check(result.check)
    changes = {"Loaded": result.loaded, "Kept": result.kept, "Unloaded": result.unloaded}
    yield from (f"{what} {some(names, 20)}." for what, names in changes.items() if names)
    yield from result.notes


@click.command("deploy")
@click.argument("folder", metavar="DIR")
@click.option("--server", required=True, metavar="URL", help="A running vLLM server.")
@click.option("--replace", metavar="FILE", help="The lock file of the bundle to unload afterwards.")
@click.option("--server-path", metavar="DIR", help="Where the server sees DIR. Default: as here.")
@options.base
@options.trust_remote_code
@options.threads
@verb(_render)
def command(**arguments: Any) -> adapterctl.Deployment:
    """Load a bundle into a running vLLM server, and prove it.

    If the server needs an API key, put it in VLLM_API_KEY.
    """
    return adapterctl.deploy(**arguments)

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.frame import figure, progress_bar, table, verb
from adapterctl.errors import count


def _render(result: adapterctl.Verification) -> Iterator[str]:
    yield f"{result.folder} {'passed' if result.passed else 'failed'}."
    rows = []
    if result.files_checked:
        rows.append(("digests", f"{count(result.files_checked, 'file')} compared with the receipt"))
    if result.modules_checked:
        modules = count(result.modules_checked, "module")
        rows.append(
            ("strength", f"{figure(result.strength)} of the adapter's effect, in {modules}")
        )
    if result.distance is not None:
        explained = f"rounding explains up to {figure(result.floor, '.3g')}"
        rows.append(("distance", f"{result.distance:.3g} of that effect; {explained}"))
    yield from table(rows)


@click.command("verify")
@click.argument("folder", metavar="DIR")
@click.option("--quick", is_flag=True, help="Stop after the digests.")
@click.option(
    "--adapter",
    "adapters",
    multiple=True,
    metavar="ADAPTER",
    help="Judge DIR as a merge of this adapter, whatever made it. May be repeated.",
)
@options.base
@options.weights
@options.initial_adapter
@options.ignore_fields
@options.trust_remote_code
@options.threads
@verb(_render)
def command(**arguments: Any) -> adapterctl.Verification:
    """Check an output against its receipt and the attached adapter."""
    with progress_bar("Hashing") as progress:
        return adapterctl.verify(progress=progress, **arguments)

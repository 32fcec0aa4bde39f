from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import completion, options
from adapterctl.cli.frame import figure, progress_bar, say, table, verb


def _render(result: adapterctl.OnnxExport) -> Iterator[str]:
    yield f"Wrote {result.output} in {result.quantized or result.dtype}."
    origin = "from the cache" if result.cached else "now cached"
    rows = [("graph", f"{', '.join(result.graphs)}, by {result.exporter} ({origin})")]
    if result.kept is not None:
        rows += [("kept", figure(result.kept)), ("error", figure(result.error, ".3g"))]
    checked = f"within {figure(result.difference, '.2g')} of PyTorch"
    checked += " with the same rounding" if result.quantized else ""
    yield from table([*rows, ("verified", checked if result.verified else "no")])
    if result.adapters and (result.verified or result.swappable):
        yield from table(
            [
                (
                    " ".join(adapter.files) or adapter.name,
                    f"strength {figure(adapter.strength)}",
                    f"distance {figure(adapter.distance, '.3g')}",
                )
                for adapter in result.adapters
            ]
        )
    yield from result.notes


def _announce(line: str) -> None:
    if sys.stderr.isatty():
        say(line, err=True)


@click.command("onnx")
@click.argument("adapters", nargs=-1, metavar="REF...", shell_complete=completion.adapters)
@options.output
@click.option("--swappable", is_flag=True, help="One base graph, and a file for each adapter.")
@click.option("--dtype", default="float32", metavar="TYPE", help="float32 (default) or float16.")
@click.option("--quantize", type=click.Choice(["int8", "int4"]), help="Quantise linear layers.")
@click.option("--no-verify", is_flag=True, help="Publish it without running it.")
@options.base_as_trained
@options.force
@options.threads
@verb(_render)
def command(no_verify: bool, **arguments: Any) -> adapterctl.OnnxExport:
    """Write a merged ONNX model, or one graph with swappable adapters.

    REF is an adapter, or a folder that `merge` wrote. The graph is run in ONNX Runtime against the
    attached adapter before it is published.
    """
    with progress_bar("Writing") as progress:
        return adapterctl.export_onnx(
            verify=not no_verify, progress=progress, on_step=_announce, **arguments
        )

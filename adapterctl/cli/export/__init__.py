"""The ``export`` verb: a subcommand for each target."""

import click

from adapterctl.cli.export import onnx


@click.group("export", commands=[onnx.command])
def command() -> None:
    """Write adapters in the form that a server or runtime takes."""

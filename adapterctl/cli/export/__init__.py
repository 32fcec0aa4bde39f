"""The ``export`` verb: a subcommand for each target."""

import click

from adapterctl.cli.export import gguf, onnx, peft, vllm


@click.group("export", commands=[gguf.command, onnx.command, peft.command, vllm.command])
def command() -> None:
    """Write adapters in the form that a server or runtime takes."""

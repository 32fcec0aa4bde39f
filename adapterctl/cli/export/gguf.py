from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.export.results import render
from adapterctl.cli.frame import verb


@click.command("gguf")
@options.adapter
@click.option("-o", "--output", required=True, metavar="PATH", help="NAME.gguf, or else a folder.")
@click.option(
    "--ollama-base",
    default="./base.gguf",
    metavar="MODEL",
    help="The Modelfile's FROM: the base's name in Ollama, or its file. Default: ./base.gguf.",
)
@options.base_as_trained
@options.force
@options.trust_remote_code
@options.threads
@verb(render)
def command(**arguments: Any) -> adapterctl.Export:
    """Write a LoRA file for llama.cpp, and a Modelfile for Ollama."""
    return adapterctl.export_gguf(**arguments)

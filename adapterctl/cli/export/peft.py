from __future__ import annotations

from typing import Any

import click

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.export.results import render
from adapterctl.cli.frame import verb


@click.command("peft")
@options.adapter
@options.output
@options.base_as_trained
@options.force
@options.trust_remote_code
@options.threads
@verb(render)
def command(**arguments: Any) -> adapterctl.Export:
    """Write an adapter as plain LoRA, which any reader of PEFT folders gets right."""
    return adapterctl.export_peft(**arguments)

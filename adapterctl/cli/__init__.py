"""The ``adapterctl`` command. Each verb's module parses, calls the API and renders."""

import click

import adapterctl
from adapterctl.cli import inspect, merge, unmerge, verify


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(adapterctl.__version__, prog_name="adapterctl")
def main() -> None:
    """Take LoRA adapters from the trainer to production, and prove each step.

    \b
    Exit codes:
      0  done
      1  could not run: bad or missing input, the disk, the network
      2  wrong usage
      3  ran, and refused: a failed verification, an adapter merged twice
    """


for _verb in (inspect, merge, unmerge, verify):
    main.add_command(_verb.command)

"""Options that several commands take."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from adapterctl.cli import completion

Command = TypeVar("Command", bound=Callable[..., Any])


def _numbers(
    context: click.Context, option: click.Parameter, text: str | None
) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers such as 1,-0.5.") from None


def pairs(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    if bare := [text for text in texts if "=" not in text]:
        raise click.BadParameter(f"{bare[0]!r} is not of the form KEY=VALUE.")
    return {key: value for key, _, value in (text.partition("=") for text in texts)}


adapter = click.argument("adapter", shell_complete=completion.adapters)
reference = click.argument("reference", metavar="REF", shell_complete=completion.references)
alias_reference = click.argument(
    "reference", metavar="NAME@ALIAS", shell_complete=completion.references
)
optional_name = click.argument("name", required=False, shell_complete=completion.references)
tags = click.option(
    "--tag", "tags", multiple=True, callback=pairs, metavar="KEY=VALUE", help="May be repeated."
)
note = click.option("-m", "--note", metavar="TEXT", help="A note to attach.")
limit = click.option("--limit", type=click.IntRange(min=0), metavar="N", help="At most this many.")
allow_base_mismatch = click.option(
    "--allow-base-mismatch",
    is_flag=True,
    help="Go on with a base that is not the one that the adapter was trained on.",
)
output = click.option("-o", "--output", required=True, metavar="DIR", help="The folder to write.")
force = click.option(
    "--force", is_flag=True, help="Replace an earlier output that nothing was added to."
)
html = click.option("--html", metavar="FILE", help="Write a report as one web page.")
force_report = click.option(
    "--force", is_flag=True, help="Let a report replace a file that is not one."
)
base = click.option("--base", metavar="MODEL", help="The base's folder, or its Hub id[@revision].")
weights = click.option(
    "--weights", callback=_numbers, metavar="1,-0.5", help="How much of each adapter. Default: 1."
)
initial_adapter = click.option(
    "--initial-adapter",
    metavar="ADAPTER",
    help="The adapter before training, for initialisations that alter the base.",
)
ignore_fields = click.option(
    "--ignore-field",
    "ignore_fields",
    multiple=True,
    metavar="NAME",
    help="Accept a config field that adapterctl does not know. May be repeated.",
)
trained_on = click.option(
    "--trained-on",
    type=click.Choice(["nf4", "fp4", "int8", "none"]),
    help="How the base was quantised in training. Default: what the trainer recorded.",
)
block_size = click.option("--block-size", type=int, metavar="N", help="For 4 bits. Default: 64.")
double_quant = click.option(
    "--double-quant/--no-double-quant", default=None, help="Whether the scales are quantised too."
)
trust_remote_code = click.option(
    "--trust-remote-code",
    is_flag=True,
    help="Run a stored suite's Python code, and the model's where transformers lacks its class.",
)
threads = click.option(
    "--threads",
    type=click.IntRange(min=1),
    metavar="N",
    help="Worker threads. Default: one a core, up to 8.",
)
suite = click.option(
    "--suite",
    default="general",
    metavar="SUITE",
    help="A suite's file, general (the default), standard, or NAME@ALIAS for that alias's.",
)
device = click.option(
    "--device", default="auto", help="Such as cpu, cuda:1 or mps. Default: a GPU if there is one."
)


def base_as_trained(command: Command) -> Command:
    """The options that find a base, and take it as it was trained."""
    quantisation = (trained_on, block_size, double_quant)
    for option in reversed(
        (base, *quantisation, initial_adapter, ignore_fields, allow_base_mismatch)
    ):
        command = option(command)
    return command

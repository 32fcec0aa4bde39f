from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

import adapterctl
from adapterctl.cli import completion, options
from adapterctl.cli.frame import table, verb

if TYPE_CHECKING:
    from adapterctl.api.run import Answer

_REST_OF_COMMIT = re.compile(r"(?<=@[0-9a-f]{7})[0-9a-f]{33,}")


def _render(result: adapterctl.Generation) -> Iterator[str]:
    differ = len({answer.chat for answer in result.answers}) > 1

    def label(answer: Answer) -> str:
        return _REST_OF_COMMIT.sub("", answer.model) + " (chat)" * (differ and answer.chat)

    for prompt, answers in groupby(result.answers, lambda answer: answer.prompt):
        yield prompt
        yield from table(
            [
                ("" if number else label(answer), line)
                for answer in answers
                for number, line in enumerate(answer.text.strip().splitlines() or ["(nothing)"])
            ]
        )


@click.command("run")
@click.argument(
    "references", nargs=-1, required=True, metavar="REF...", shell_complete=completion.adapters
)
@click.option("--prompt", required=True, multiple=True, metavar="TEXT", help="May be repeated.")
@click.option(
    "--chat/--no-chat",
    default=None,
    help="Use the chat template. Default: yes, unless `train` had plain prompts.",
)
@click.option("--max-new-tokens", type=int, default=64, metavar="N", help="Default: 64.")
@options.device
@options.base_as_trained
@options.trust_remote_code
@verb(_render)
def command(**arguments: Any) -> adapterctl.Generation:
    """Generate with adapters and their base, side by side.

    A REF is an adapter, or a folder that merge wrote. Decoding is greedy.
    """
    return adapterctl.run(**arguments)

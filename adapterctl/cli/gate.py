from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import completion, options
from adapterctl.cli.frame import progress_bar, table, verb


def _render(result: adapterctl.Verdict) -> Iterator[str]:
    from adapterctl.reports import wording

    for baseline, tasks in wording.comparisons(result):
        yield f"Against {baseline}:"
        yield from table(wording.task_table(tasks, wording.printable))
        for task in (task for task in tasks if task.worst):
            yield f"Worst items of {task.name}:"
            yield from table(wording.worst_table(task, wording.printable))
    yield from wording.warnings(result)
    if result.verdict == "pass":  # The others are errors, and say so on stderr.
        yield wording.headline(result)


@click.command("gate")
@click.argument("reference", metavar="REF", shell_complete=completion.adapters)
@options.suite
@click.option("--against", metavar="REF", help="The current release, such as support@prod.")
@click.option("--markdown", metavar="FILE", help="Write a report for a pull request.")
@click.option("--junit", metavar="FILE", help="Write a JUnit XML report.")
@click.option("--force", is_flag=True, help="Let a report replace a file that is not one.")
@options.device
@options.scored_model
@options.trust_remote_code
@verb(_render)
def command(**arguments: Any) -> adapterctl.Verdict:
    """Pass an adapter, or refuse it for a regression or for doing nothing.

    REF is an adapter, or a folder that merge wrote. The exit code is 0 for a pass, 3 for a
    refusal, and 4 when the suite has too few items to tell.
    """
    with progress_bar("Scoring", in_bytes=False) as progress:
        return adapterctl.gate(progress=progress, **arguments)

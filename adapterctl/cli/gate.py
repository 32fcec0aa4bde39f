from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import click

import adapterctl
from adapterctl.cli import completion, options
from adapterctl.cli.frame import progress_bar, table, verb
from adapterctl.errors import InconclusiveError, RefusedError, UsageError


@dataclass(frozen=True, slots=True)
class _Unscored:
    """The keys that scripts rely on, for a gate that a wrong base or missing scores ended."""

    verdict: str
    tasks: tuple[()] = ()


def _render(result: adapterctl.Verdict | adapterctl.Fleet | _Unscored) -> Iterator[str]:
    from adapterctl.reports import wording

    if isinstance(result, _Unscored):
        return
    if isinstance(result, adapterctl.Fleet):
        yield from table(wording.fleet_table(result, wording.printable), indent="")
        yield from result.notes + [wording.tally(result)] * (result.verdict == "pass")
        return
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
@click.argument("references", metavar="REF...", nargs=-1, shell_complete=completion.adapters)
@click.option("--alias", help="Add every version that holds this alias.")
@options.tags
@click.option("--scheduler", metavar="ADDRESS", help="Run them on this Dask cluster.")
@options.suite
@click.option(
    "--against", metavar="REF", help="The current release, such as support@prod or @prod."
)
@click.option("--markdown", metavar="FILE", help="Write a report for a pull request.")
@click.option("--junit", metavar="FILE", help="Write a JUnit XML report.")
@options.html
@options.force_report
@options.device
@options.base_as_trained
@options.trust_remote_code
@verb(_render)
def command(
    references: tuple[str, ...], html: str | None, **arguments: Any
) -> adapterctl.Verdict | adapterctl.Fleet:
    """Pass adapters, or refuse them for a regression or for doing nothing.

    REF is an adapter, or a folder that merge wrote. The exit code is 0 for a pass, 3 for a
    refusal, and 4 when the suite has too few items to tell. For many, it is the gravest.
    """
    many = {name: arguments.pop(name) for name in ("alias", "tags", "scheduler")}
    with progress_bar("Scoring", in_bytes=False) as progress:
        if len(references) == 1 and not any(many.values()):
            return _gate(references[0], html=html, progress=progress, **arguments)
        if html is not None:
            raise UsageError("--html is for one adapter. For many, run `adapterctl report`.")
        return adapterctl.gate_many(references, progress=progress, **many, **arguments)


def _gate(reference: str, **arguments: Any) -> adapterctl.Verdict:
    try:
        return adapterctl.gate(reference, **arguments)
    except (RefusedError, InconclusiveError) as error:
        verdict = "refuse" if isinstance(error, RefusedError) else "inconclusive"
        vars(error).setdefault("result", _Unscored(verdict))
        raise

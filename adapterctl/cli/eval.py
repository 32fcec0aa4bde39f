from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import adapterctl
from adapterctl.cli import completion, options
from adapterctl.cli.frame import progress_bar, table, verb

_reference = click.argument(
    "reference", metavar="[REF]", required=False, shell_complete=completion.adapters
)
_baseline = click.option("--baseline", is_flag=True, help="The scores are those of REF's base.")


def _render(result: adapterctl.Evaluation) -> Iterator[str]:
    for task in (task for task in result.tasks if task.per_item):
        names = [name for name in task.metrics if task.per_item and name in task.per_item[0]]
        rows = [[row["id"], *(f"{row[n]:.6g}" for n in names)] for row in task.per_item or ()]
        yield from table([[task.name, *names], *rows], indent="")
        yield ""
    yield f"The stored scores of {result.model}:"
    yield from table(
        [
            (
                task.name,
                f"{task.items:,} items" if task.items else "summary only",
                ", ".join(f"{name} {value:.4f}" for name, value in task.metrics.items()),
            )
            for task in result.tasks
        ]
    )


def _scores(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, float]:
    try:
        return {k: float(v) for k, v in options.pairs(context, option, texts).items()}
    except ValueError:
        raise click.BadParameter("Each value must be a number, as in acc=0.91.") from None


@click.group("eval")
def command() -> None:
    """Score a model, or store scores from elsewhere.

    REF is an adapter, or a folder that merge wrote. Without one, the model is --base.
    """


@command.command("run")
@_reference
@options.suite
@click.option("--per-item", is_flag=True, help="Print each item's scores too.")
@options.device
@options.base_as_trained
@options.trust_remote_code
@verb(_render)
def run(**arguments: Any) -> adapterctl.Evaluation:
    """Score REF and its base on a suite, and store each item's scores."""
    with progress_bar("Scoring", in_bytes=False) as progress:
        return adapterctl.eval_run(progress=progress, **arguments)


@command.command("import")
@click.argument("paths", nargs=-1, required=True, metavar="[REF] RESULTS")
@_baseline
@options.base_as_trained
@verb(_render)
def import_(paths: tuple[str, ...], **arguments: Any) -> adapterctl.Evaluation:
    """Store lm-eval's results, and its samples if it logged them.

    RESULTS is its results_*.json, or the folder that was its --output_path.
    """
    if len(paths) > 2:
        raise click.UsageError("Import one results file at a time.")
    return adapterctl.eval_import(paths[0] if paths[1:] else None, paths[-1], **arguments)


@command.command("record")
@_reference
@click.option("--task", required=True, metavar="NAME", help="The task's name in the suite.")
@click.option("--items", metavar="FILE", help="A row for each item, with an id and its scores.")
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="NAME",
    help="A field of --items that is a score. Default: all. May be repeated.",
)
@click.option(
    "--score",
    "scores",
    multiple=True,
    callback=_scores,
    metavar="METRIC=VALUE",
    help="A summary, where there are no items. May be repeated.",
)
@_baseline
@options.base_as_trained
@verb(_render)
def record(**arguments: Any) -> adapterctl.Evaluation:
    """Store your own scores, for a suite's recorded tasks."""
    return adapterctl.eval_record(**arguments)

"""A verdict for a pull request or a job summary."""

import re
from collections.abc import Iterator

from adapterctl.evaluation.fleet import Fleet
from adapterctl.evaluation.verdicts import Verdict
from adapterctl.reports import wording

START = "<!-- adapterctl gate -->"


def render(result: Verdict | Fleet) -> str:
    blocks = _of_fleet(result) if isinstance(result, Fleet) else _blocks(result)
    return "\n\n".join(filter(None, (START, *blocks))) + "\n"


def _of_fleet(fleet: Fleet) -> Iterator[str]:
    yield f"### {wording.tally(fleet, _code)}"
    yield _table(wording.fleet_table(fleet, _code))
    yield from fleet.notes


def _blocks(verdict: Verdict) -> Iterator[str]:
    yield f"### {wording.headline(verdict, _code)}"
    yield "\n".join(f"- {reason}" for reason in wording.reasons(verdict, _code))
    yield wording.advice(verdict)
    for baseline, tasks in wording.comparisons(verdict):
        yield f"Against {_code(baseline)}:"
        yield _table(wording.task_table(tasks, _code))
        for task in (task for task in tasks if task.worst):
            yield f"Worst items of {_code(task.name)}:"
            yield _table(wording.worst_table(task, _code))
    yield from wording.warnings(verdict, _code)
    yield f"Digests: candidate `{verdict.digest[:12]}`, suite `{verdict.suite_digest[:12]}`."


def _code(text: str) -> str:
    """A code span, inside which nothing is markup, a link or a mention."""
    if not (text := " ".join(wording.printable(text).split())):
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _table(rows: wording.Table) -> str:
    head, *body = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))

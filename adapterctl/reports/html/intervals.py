"""Place each task's change, and its bounds, against its margin.

Tasks differ in their units, so each has its own scale. All put the margin in the middle and the
better side on the right, so that one look down the plot finds the tasks that cross it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from adapterctl.evaluation.verdicts import TaskVerdict
from adapterctl.reports import wording

_MIDDLE, _REACH = 50, 44  # In percent of the width.
_LEAST_MARGINS = 2  # To either side, so that rows near their margins share a scale.


@dataclass(frozen=True, slots=True)
class Row:
    """Places are in percent of the plot's width."""

    task: TaskVerdict
    words: dict[str, str]  # By the column that they have in every report.
    zero: float
    change: float | None  # None when it is not a number.
    bounds: tuple[float, ...]  # Left and right; empty for a summary.
    refusal_bound: float | None  # Only where it is the reason that a task is not refused.


def rows(tasks: list[TaskVerdict]) -> Iterator[Row]:
    head, *body = wording.task_table(tasks)
    for task, words in zip(tasks, body, strict=True):
        yield _row(task, dict(zip(head, words, strict=True)))


def _row(task: TaskVerdict, words: dict[str, str]) -> Row:
    margin, sign = task.threshold or 0.0, 1 if task.higher_is_better else -1
    bounds = task.interval or ()
    hope = task.refusal_bound if task.verdict == "inconclusive" and bounds else None
    shown = [v for v in (task.difference, *bounds, hope) if v is not None and math.isfinite(v)]
    reach = max([_LEAST_MARGINS * abs(margin), *(abs(value - margin) for value in shown)]) or 1

    def place(value: float) -> float:
        return round(_MIDDLE + sign * _REACH * (value - margin) / reach, 1)

    return Row(
        task,
        words,
        zero=place(0),
        change=place(task.difference) if task.difference in shown and task.is_finite else None,
        bounds=tuple(sorted(map(place, bounds))),
        refusal_bound=place(hope) if hope is not None and hope in shown else None,
    )

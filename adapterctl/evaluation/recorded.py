"""Read scores that a user worked out elsewhere."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from adapterctl.data.rows import Row, read_rows
from adapterctl.errors import InputError, UsageError
from adapterctl.evaluation.scores import Scores, Series, excerpt

MAX_METRICS = 200

_ID, _TEXT, _WEIGHT = "id", "text", "weight"
_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average", "overall")


def read_items(path: Path, metrics: Sequence[str] = ()) -> Scores:
    """A row for each item. Without ``metrics``, each field but id, text and weight is one."""
    rows: dict[str, Row] = {}
    for row in read_rows(path):
        if not row.has(_ID):
            raise row.error("has no id", "Each item needs one, to pair it with the other model's.")
        if (earlier := rows.setdefault(row.text(_ID).strip(), row)) is not row:
            raise row.error(f"has the same id as line {earlier.line}")
    if (last := next(reversed(rows))).casefold().rstrip(":") in _TOTALS:
        raise rows[last].error("looks like a row of totals", "Delete it, or give it another id.")
    fields = {name.strip().lower() for row in rows.values() for name in row.fields}
    names = [name.lower() for name in metrics] or sorted(fields - {_ID, _TEXT, _WEIGHT})
    if not names:
        raise InputError(f"{path} has no scores.", hint="Add a field for each metric, such as acc.")
    if len(names) > MAX_METRICS:
        raise InputError(
            f"{path} has {len(names):,} metrics; the limit is {MAX_METRICS}.",
            hint="Name those to keep with --metric.",
        )
    weights = np.array([_weight(row) if _WEIGHT in fields else 1.0 for row in rows.values()])
    try:
        columns = {name: np.array([row.number(name) for row in rows.values()]) for name in names}
    except InputError as error:
        choose = "" if metrics else " If it is not a score, name those that are with --metric."
        raise InputError(error.summary, hint=error.hint + choose) from error
    return Scores(
        origin="recorded",
        items=list(rows),
        excerpts=[excerpt(row.text(_TEXT)) if row.has(_TEXT) else "" for row in rows.values()],
        series={name: Series(values, weights) for name, values in columns.items()},
    )


def _weight(row: Row) -> float:
    if (weight := row.number(_WEIGHT)) <= 0:
        raise row.error("has a weight that is not above 0")
    return weight


def from_summary(metrics: Mapping[str, float]) -> Scores:
    if not all(name.strip() and math.isfinite(value) for name, value in metrics.items()):
        raise UsageError("Each score needs a name and a finite number, as in acc=0.91.")
    summaries = {name.strip().lower(): float(value) for name, value in metrics.items()}
    return Scores(origin="recorded", summaries=summaries)

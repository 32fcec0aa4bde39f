"""Chart each score over an adapter's versions. Places are in percent of a chart's size."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from adapterctl.evaluation.verdicts import TaskVerdict
from adapterctl.registry.values import Result, Version
from adapterctl.reports.html.entries import Entry

MOST_CHARTS = 60  # One suite of lm-eval's can have hundreds of tasks.
_MOST_LABELS = 7


class _Score(NamedTuple):
    version: Version
    result: Result
    value: float
    judged: TaskVerdict | None

    @property
    def footing(self) -> object:
        """Where this differs, two scores are not of the same thing."""
        base = self.version.base
        return base.fingerprint or base, self.result.items, self.result.imported


class Point(NamedTuple):
    x: float
    y: float
    score: _Score


@dataclass(frozen=True, slots=True)
class Trend:
    task: str
    metric: str
    higher_is_better: bool | None  # Only a verdict says.
    points: list[Point]
    line: str  # These two are SVG paths.
    baseline: str
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Trends:
    main: list[Trend]  # For each task, the metric that decides it, or else its first.
    others: list[Trend]
    left_out: int
    labels: dict[int, float]  # Some versions' numbers, with their places.


def chart(entries: Sequence[Entry]) -> Trends:
    """``entries`` are oldest first."""
    step = 100 / len(entries)
    xs = {e.record.version.version: round((n + 0.5) * step, 1) for n, e in enumerate(entries)}
    series = defaultdict(list)
    for entry in entries:
        for metric, score in _scores(entry):
            series[score.result.task, metric].append(score)
    keys = sorted(series, key=lambda k: (k[0], not any(s.judged for s in series[k]), k[1] == "kl"))
    main = sorted({key[0]: key for key in reversed(keys)}.values())
    shown = [*main, *sorted(set(keys) - set(main))][:MOST_CHARTS]
    trends = [_trend(*key, series[key], xs, step) for key in shown]
    labels = dict(list(xs.items())[:: -len(xs) // _MOST_LABELS])
    return Trends(trends[: len(main)], trends[len(main) :], len(keys) - len(shown), labels)


def _scores(entry: Entry) -> Iterator[tuple[str, _Score]]:
    tasks = (task for _, verdict in entry.verdicts if verdict for task in verdict.tasks)
    # By its value too, since another suite may have a task of that name on other items.
    judged = {(task.name, task.metric, task.candidate): task for task in tasks}
    version = entry.record.version
    for result in version.results:
        for metric, value in result.metrics.items():
            yield metric, _Score(version, result, value, judged.get((result.task, metric, value)))


def _trend(
    task: str, metric: str, scores: list[_Score], xs: dict[int, float], step: float
) -> Trend:
    judged = {xs[score.version.version]: score.judged for score in scores if score.judged}
    values = [score.value for score in scores] + [found.baseline for found in judged.values()]
    low, high = min(values), max(values)

    def y(value: float) -> float:
        return round(100 * (high - value) / (high - low), 1) if high > low else 50

    points = [Point(xs[score.version.version], y(score.value), score) for score in scores]
    joined = ((a, b) for a, b in pairwise(points) if a.score.footing == b.score.footing)
    return Trend(
        task,
        metric,
        next((found.higher_is_better for found in judged.values()), None),
        points,
        line="".join(f"M{a.x} {a.y}L{b.x} {b.y}" for a, b in joined),
        baseline="".join(
            f"M{x - step / 2:.1f} {y(found.baseline)}h{step:.1f}" for x, found in judged.items()
        ),
        low=low,
        high=high,
    )

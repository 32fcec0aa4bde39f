"""Decide from two models' scores whether a candidate may ship. docs/gate.md gives the rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from adapterctl.errors import InputError, count, some
from adapterctl.evaluation import statistics
from adapterctl.evaluation.scores import Scores, Series
from adapterctl.evaluation.statistics import RISK, Gain
from adapterctl.evaluation.suites import Suite, Task

Outcome = Literal["pass", "refuse", "inconclusive"]

_WORST_SHOWN = 5
_NOISE, _RELATIVE_NOISE = 1e-3, 1e-5  # In nats: float32, summed in another order.
_ROUNDING = 1e-12  # So that 0.90 - 0.92 is within a margin of 0.02.
_KL_WARNING = 0.5  # Nats per token.


@dataclass(frozen=True, slots=True)
class Run:
    """One model's scores, in the order of the suite's tasks."""

    label: str
    digest: str
    scores: Sequence[Scores]
    untrained: bool = False  # Its tensors show that it changes nothing.


@dataclass(frozen=True, slots=True)
class Pair:
    baseline: float
    candidate: float


@dataclass(frozen=True, slots=True)
class WorstItem:
    item: str
    text: str
    baseline: float
    candidate: float


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskVerdict:
    """Differences are the candidate's score less the baseline's, in the metric's units."""

    name: str
    metric: str
    higher_is_better: bool
    baseline: float
    candidate: float
    threshold: float | None  # The worst difference that is allowed. None if it decides nothing.
    verdict: Outcome | None = None
    evidence: Literal["paired", "summary"] = "summary"
    origin: str = "run"
    items: int | None = None
    interval: tuple[float, float] | None = None  # Each end is a one-sided 95% bound.
    refusal_bound: float | None = None  # Its hopeful end, corrected for the number of tasks.
    items_needed: int | None = None
    kl: float | None = None
    others: dict[str, Pair] = field(default_factory=dict)  # Reported only.
    worst: list[WorstItem] = field(default_factory=list)

    @property
    def difference(self) -> float:
        return self.candidate - self.baseline

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.candidate)

    @property
    def demands_gain(self) -> bool:
        return self.threshold is not None and self.threshold * _sign(self.higher_is_better) > 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    verdict: Outcome
    candidate: str
    digest: str  # The adapter's, or the fingerprint of a merged folder's weights.
    sources: list[str] = field(default_factory=list)  # The digests of a merged folder's adapters.
    base: str
    base_fingerprint: str
    suite: str
    suite_digest: str
    idle: bool  # It behaves as its base does.
    tasks: list[TaskVerdict]  # Against the base.
    against: str | None  # The current release, if one was given.
    against_tasks: list[TaskVerdict]
    vacant: str | None = None  # The alias that was given as the release, if nothing holds it yet.
    drifted: list[str]  # The tasks on which KL gives an early warning.


def decide(suite: Suite, base: Run, candidate: Run, release: Run | None = None) -> Verdict:
    # Passing needs every task to pass, so only refusals gain chances as tasks are added.
    refusal_risk = RISK / max(sum(task.decides for task in suite.tasks) * (2 if release else 1), 1)

    def against(baseline: Run) -> list[TaskVerdict]:
        return [
            _judge(task, *_paired(task, baseline, candidate, n), baseline is base, refusal_risk)
            for n, task in enumerate(suite.tasks)
        ]

    tasks, release_tasks = against(base), against(release) if release else []
    idle = candidate.untrained or _is_idle(base, candidate)
    found = {task.verdict for task in (*tasks, *release_tasks)}
    outcome: Outcome = "inconclusive" if "inconclusive" in found else "pass"
    drifted = [
        task.name
        for task in tasks
        if task.kl is not None and task.kl > _KL_WARNING and not task.demands_gain
    ]
    return Verdict(
        verdict="refuse" if idle or "refuse" in found else outcome,
        candidate=candidate.label,
        digest=candidate.digest,
        base=base.label,
        base_fingerprint=base.digest,
        suite=suite.name,
        suite_digest=suite.digest,
        idle=idle,
        tasks=tasks,
        against=release.label if release else None,
        against_tasks=release_tasks,
        drifted=drifted,
    )


def _is_idle(base: Run, candidate: Run) -> bool:
    before, after = (np.concatenate([s.logprobs for s in run.scores]) for run in (base, candidate))
    same_shape = len(before) == len(after) > 0
    return same_shape and np.allclose(after, before, rtol=_RELATIVE_NOISE, atol=_NOISE)


def _paired(task: Task, baseline: Run, candidate: Run, number: int) -> tuple[Scores, Scores]:
    """Both runs' scores, with their items in one order."""
    before, after, metric = baseline.scores[number], candidate.scores[number], task.settings.metric
    for run, scores in ((baseline, before), (candidate, after)):
        if metric not in scores.metrics:
            raise InputError(
                f"The scores of {run.label} on {task.name} have no metric {metric!r}.",
                hint=f"Set the task's metric to one of {some(map(repr, scores.metrics), 10)}.",
            )
    if not math.isfinite(before.metrics[metric]):
        raise InputError(f"{baseline.label} has no finite {metric} on {task.name} to compare with.")
    if task.settings.margin_in_points and 0 < before.metrics[metric] <= 1:
        raise InputError(
            f"{task.name} has a margin of 1 or more, and its {metric} is not in percent.",
            hint="As a share, 2 points are 0.02.",
        )
    is_percent = 1 + _NOISE < after.metrics[metric] <= 100
    if task.settings.is_share and 0 < before.metrics[metric] <= 1 and is_percent:
        raise InputError(
            f"{candidate.label} has its {metric} on {task.name} in percent, "
            f"and {baseline.label} seems to have it as a share.",
            hint="Record both as shares, from 0 to 1.",
        )
    faults = [
        f"Only {run.label} has {count(len(own), 'item')}: {some(own)}."
        for run, mine, other in ((baseline, before, after), (candidate, after, before))
        if (own := sorted(set(mine.items) - set(other.items)))
    ]
    if before.protocol != after.protocol:
        faults.append("They differ in their prompts, shots, number of items or other settings.")
    if faults:
        raise InputError(
            f"{baseline.label} and {candidate.label} were not scored alike on {task.name}.",
            faults,
            "Score both on the same items, in the same way.",
        )
    places = {item: place for place, item in enumerate(before.items)}
    order = [places[item] for item in after.items]
    before = replace(before, series={n: s.take(order) for n, s in before.series.items()})
    old, new = before.series.get(metric), after.series.get(metric)
    if old and new and (unlike := np.flatnonzero(old.weights != new.weights)).size:
        # Finer tokens lower a perplexity, and other weights move a mean, with no gain at all.
        raise InputError(
            f"{baseline.label} and {candidate.label} count the {metric} of {task.name} "
            f"in different units, first in item {after.items[unlike[0]]}.",
            hint="Give each item the same weight in both."
            if after.origin == "recorded"
            else "Their tokenizers differ. Decide on bits_per_byte.",
        )
    return before, after


def _sign(higher_is_better: bool) -> int:
    return 1 if higher_is_better else -1


def _least_gain(task: Task, against_base: bool) -> float | None:
    """A gain is demanded over the base only. A release that has it must just be kept up with."""
    max_drop, min_gain = task.settings.max_drop, task.settings.min_gain
    if against_base and min_gain is not None:
        return min_gain
    margin = min_gain if max_drop is None else max_drop
    return None if margin is None else -margin


def _judge(
    task: Task, before: Scores, after: Scores, against_base: bool, refusal_risk: float
) -> TaskVerdict:
    metric, sign = task.settings.metric, _sign(task.settings.rises)
    least, old, new = _least_gain(task, against_base), before.metrics, after.metrics
    result = TaskVerdict(
        name=task.name,
        metric=metric,
        higher_is_better=task.settings.rises,
        baseline=old[metric],
        candidate=new[metric],
        threshold=None if least is None else sign * least + 0.0,
        origin=after.origin,
        kl=new.get("kl") if against_base and after.origin == "run" else None,
        others={n: Pair(old[n], new[n]) for n in new if n in old and n not in (metric, "kl")},
    )
    if not result.is_finite:
        return replace(result, verdict="refuse", evidence="paired" if after.items else "summary")
    if metric not in before.series or metric not in after.series:
        if least is None:
            return result
        enough = sign * result.difference >= least - _ROUNDING
        return replace(result, verdict="pass" if enough else "refuse")
    gain = statistics.compare(before.series[metric], after.series[metric], sign)
    difference = gain if sign > 0 else -gain
    bounds = (difference.lower(RISK), difference.upper(RISK))
    interval = bounds if all(map(math.isfinite, bounds)) else None
    result = replace(result, evidence="paired", items=difference.items, interval=interval)
    if least is None:
        return result
    outcome, needed = _outcome(gain, least, refusal_risk)
    return replace(
        result,
        verdict=outcome,
        refusal_bound=sign * gain.upper(refusal_risk),
        items_needed=needed,
        worst=_worst(before.series[metric], after, metric, sign) if outcome == "refuse" else [],
    )


def _outcome(gain: Gain, least: float, refusal_risk: float) -> tuple[Outcome, int | None]:
    """The outcome and, where it is open, the number of items that would settle it."""
    if gain.lower(RISK) >= least:
        return "pass", None
    if gain.upper(refusal_risk) < least:
        return "refuse", None
    if gain.mean > least:
        return "inconclusive", gain.items_to_clear(least, RISK)
    return "inconclusive", (-gain).items_to_clear(-least, refusal_risk)


def _worst(before: Series, after: Scores, metric: str, sign: int) -> list[WorstItem]:
    gains = sign * (after.series[metric].values - before.values)
    old, new = before.each, after.series[metric].each
    return [
        WorstItem(after.items[n], after.excerpts[n], float(old[n]), float(new[n]))
        for n in np.argsort(gains, kind="stable")[:_WORST_SHOWN]
        if gains[n] < 0
    ]

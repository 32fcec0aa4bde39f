"""The ``eval`` verbs: score a model, or store scores from elsewhere."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Unpack

from adapterctl.api.choices import ModelOptions
from adapterctl.api.evidence import Evidence
from adapterctl.api.promotion import open_to_run
from adapterctl.api.subjects import SubjectFinder
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.documents import Json
from adapterctl.errors import InputError, UsageError, io_errors
from adapterctl.evaluation import imported, recorded, suites
from adapterctl.evaluation.evaluator import Evaluator, Options, recorded_key
from adapterctl.evaluation.scores import Scores
from adapterctl.evaluation.subjects import Subject
from adapterctl.parallel import Progress, Workers
from adapterctl.paths import expanded


@dataclass(frozen=True, slots=True)
class TaskScores:
    name: str
    origin: str
    items: int | None  # None for a summary.
    metrics: dict[str, float]
    per_item: list[Json] | None = None


@dataclass(frozen=True, slots=True)
class Evaluation:
    model: str
    digest: str  # The adapter's, or the fingerprint of a whole model's weights.
    tasks: list[TaskScores]


def eval_run(
    reference: Location | None = None,
    *,
    suite: Location = suites.DEFAULT,
    per_item: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **model: Unpack[ModelOptions],
) -> Evaluation:
    """Score an adapter or a merged folder, and its base; or with no reference, ``base`` alone."""
    with io_errors(), Workers() as workers, ExitStack() as cleanup:
        loaded = open_to_run(suite, trust_remote_code)
        subject = SubjectFinder(workers, cleanup, **model).open(reference)
        evaluator = Evaluator(loaded, Evidence(), Options(device, trust_remote_code, progress))
        evaluator.measure([subject.base, subject] if subject.base else [subject])
        found = {t.name: scores for t in loaded.tasks if (scores := evaluator.find(subject, t))}
    if not found:
        raise InputError(
            f"Every task of {loaded.name} is recorded, so there is nothing to run.",
            hint="Store their scores with `adapterctl eval record` or `eval import`.",
        )
    return _evaluation(subject, found, per_item)


def eval_import(
    reference: Location | None,
    results: Location,
    *,
    baseline: bool = False,
    **model: Unpack[ModelOptions],
) -> Evaluation:
    """Store what lm-eval wrote. With ``baseline``, the scores are of the reference's base."""
    with io_errors(), Workers() as workers, ExitStack() as cleanup:
        run = imported.read_run(expanded(results))
        subject = _scored(SubjectFinder(workers, cleanup, **model), reference, baseline)
        # lm-eval's files do not identify weights, but they can show that two runs were swapped.
        if run.adapter and subject.base is None:
            raise InputError(f"{results} has the scores of {run.adapter}, not those of a base.")
        if subject.ingredient and not run.adapter and run.is_of(subject.checkpoint):
            raise InputError(
                f"{results} has the scores of the base, with no adapter.",
                hint="Pass --baseline to store them as that.",
            )
        return _store(subject, run.scores)


def eval_record(
    reference: Location | None,
    task: str,
    *,
    items: Location | None = None,
    metrics: Sequence[str] = (),
    scores: Mapping[str, float] | None = None,
    baseline: bool = False,
    **model: Unpack[ModelOptions],
) -> Evaluation:
    """Store a task's scores from elsewhere: a file of ``items``, or a summary as ``scores``."""
    if (items is None) == (not scores) or (metrics and scores) or not task.strip():
        raise UsageError("Name a task, and give either --items FILE or --score METRIC=VALUE.")
    with io_errors(), Workers() as workers, ExitStack() as cleanup:
        if items is None:
            found = recorded.from_summary(scores or {})
        else:
            names = [metrics] if isinstance(metrics, str) else metrics
            found = recorded.read_items(expanded(items), names)
        subject = _scored(SubjectFinder(workers, cleanup, **model), reference, baseline)
        return _store(subject, {task: found})


def _scored(finder: SubjectFinder, reference: Location | None, baseline: bool) -> Subject:
    subject = finder.open(reference)
    return subject.base if baseline and subject.base else subject


def _store(subject: Subject, found: dict[str, Scores]) -> Evaluation:
    evidence = Evidence()
    for name, scores in found.items():
        evidence.keep(subject, recorded_key(name), name, scores)
    return _evaluation(subject, found, per_item=False)


def _evaluation(subject: Subject, found: dict[str, Scores], per_item: bool) -> Evaluation:
    tasks = [
        TaskScores(name, s.origin, len(s.items) or None, s.metrics, s.rows() if per_item else None)
        for name, s in found.items()
    ]
    return Evaluation(subject.label, subject.digest, tasks)

"""The ``gate`` verb, on many adapters: in turn here, or on any executor."""

import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from adapterctl.api import clusters, inputs, rosters, selection
from adapterctl.api.choices import ModelOptions
from adapterctl.api.judging import Judge, Terms
from adapterctl.api.promotion import open_to_run
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.errors import AdapterctlError, InputError, UsageError, io_errors
from adapterctl.evaluation import suites
from adapterctl.evaluation.evaluator import Options
from adapterctl.evaluation.fleet import EXIT_CODES, Fleet, Gated, gravest
from adapterctl.parallel import Progress, Workers
from adapterctl.registry import addresses
from adapterctl.registry.database import Database
from adapterctl.reports import files, wording


class FleetError(AdapterctlError):
    """Not all of them passed. ``result`` has each outcome, and ``exit_code`` is the gravest."""

    def __init__(self, result: Fleet) -> None:
        super().__init__(wording.tally(result))
        self.result, self.exit_code = result, EXIT_CODES[result.verdict]


@dataclass(frozen=True, slots=True)
class _Run:
    """All that a worker is sent. It has no database's address, which may hold a password."""

    key: str
    registry: str  # Its identity.
    terms: Terms


def gate_many(
    references: Location | Sequence[Location] = (),
    *,
    alias: str | None = None,
    tags: Mapping[str, str] | None = None,
    suite: Location = suites.DEFAULT,
    against: Location | None = None,
    scheduler: str | Executor | None = None,
    markdown: Location | None = None,
    junit: Location | None = None,
    force: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **model: Unpack[ModelOptions],
) -> Fleet:
    """Gate each of ``references``, and each version with that alias and those tags.

    ``scheduler`` is a Dask scheduler's address, or any executor. ``progress`` counts adapters.
    Returns if all pass, and raises `FleetError` otherwise.
    """
    given = inputs.as_list(references)
    if not (given or alias or tags):
        raise UsageError("Give at least one adapter, or choose some with --alias or --tag.")
    if model.get("initial_adapter") is not None:
        raise UsageError("--initial-adapter goes with one adapter at a time.")
    with io_errors(), Workers() as workers, ExitStack() as cleanup:
        reports = files.prepared(force, markdown=markdown, junit=junit)
        (loaded := open_to_run(suite, trust_remote_code)).require_margins()
        versions, notes = selection.matching(alias, tags or {}, model.get("base"), workers)
        groups = rosters.by_base(given, versions)
        if scheduler is not None:  # A worker has a working folder of its own.
            against, model["base"] = _anywhere(against), _anywhere(model.get("base"))
        terms = Terms(loaded, against, Options(device, trust_remote_code, keeps_base=True), model)
        queue, done = sorted(groups, key=groups.__getitem__), {}
        for gated in _outcomes(terms, queue, scheduler, cleanup):
            done[gated.reference] = gated
            if progress:
                progress(len(done), len(queue))
        adapters = [done[reference] for reference in groups]
        fleet = Fleet(gravest(adapters), loaded.name, adapters, notes)
        for report in reports:
            report.write(fleet)
    if fleet.verdict != "pass":
        raise FleetError(fleet)
    return fleet


def _anywhere(location: Location | None) -> Location | None:
    return Path(location).absolute() if location and os.path.lexists(location) else location


def _outcomes(
    terms: Terms, queue: list[str], scheduler: str | Executor | None, cleanup: ExitStack
) -> Iterator[Gated]:
    if scheduler is None:
        judge = Judge(terms)
        yield from (_gated(reference, partial(_judged, judge, reference)) for reference in queue)
        return
    run = shared = _Run(uuid.uuid4().hex, Database().settings()["identity"], terms)
    if isinstance(scheduler, str):
        scheduler, shared = cleanup.enter_context(clusters.executor(scheduler, run, _forget))
    futures = {scheduler.submit(_work, shared, _anywhere(one) or one): one for one in queue}
    cleanup.callback(_judges.pop, run.key, None)  # An executor's threads leave their base here.
    for future in futures:
        cleanup.callback(future.cancel)
    yield from (_gated(futures[future], future.result) for future in as_completed(futures))


def _gated(reference: str, outcome: Callable[[], Gated]) -> Gated:
    try:
        return replace(outcome(), reference=reference)
    except Exception as error:  # Such as a lack of memory, or the death of each worker that tried.
        return Gated(reference, "error", [f"{type(error).__name__}: {error}"])


def _judged(judge: Judge, location: Location) -> Gated:
    label = os.fspath(location)
    try:
        with io_errors():
            verdict = judge.decide(location)
    except AdapterctlError as error:
        endings = {code: ending for ending, code in EXIT_CODES.items()}
        first, *rest = error.lines  # A table shows the first, so that says what to do as well.
        first = f"{first} {error.hint}".strip() if error.problems else first
        return Gated(label, endings.get(error.exit_code, "error"), [first, *rest])
    return Gated(label, verdict.verdict, wording.reasons(verdict), verdict)


# A worker keeps its judge, and so its base, from one unit of work to the next.
_judges: dict[str, Judge] = {}
_one_model_at_a_time = threading.Lock()


def _work(run: _Run, location: Location) -> Gated:
    with _one_model_at_a_time:
        if (judge := _judges.get(run.key)) is None:  # Another run's end may clear them at any time.
            if not addresses.in_use() or Database().settings()["identity"] != run.registry:
                raise InputError("A worker has another registry. Set ADAPTERCTL_DB where it runs.")
            _judges.clear()
            judge = _judges[run.key] = Judge(run.terms)
        return _judged(judge, location)


def _forget() -> None:
    _judges.clear()

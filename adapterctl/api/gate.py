"""The ``gate`` verb."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from adapterctl.api.evidence import Evidence
from adapterctl.api.promotion import open_suite
from adapterctl.api.subjects import ModelOptions, Opener
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.errors import InconclusiveError, RefusedError, UsageError, io_errors
from adapterctl.evaluation import suites, verdicts
from adapterctl.evaluation.evaluator import Evaluator, Options
from adapterctl.evaluation.verdicts import Verdict
from adapterctl.parallel import Progress, Workers
from adapterctl.reports import junit as junit_format
from adapterctl.reports import markdown as markdown_format
from adapterctl.reports import wording
from adapterctl.reports.files import Format, Report


class GateRefusedError(RefusedError):
    """The candidate must not ship. ``result`` has the figures."""

    def __init__(self, result: Verdict) -> None:
        super().__init__(*wording.explanation(result))
        self.result = result


class GateInconclusiveError(InconclusiveError):
    """The suite has too few items to tell. ``result`` has the figures."""

    def __init__(self, result: Verdict) -> None:
        super().__init__(*wording.explanation(result))
        self.result = result


def gate(
    reference: Location,
    *,
    suite: Location = suites.DEFAULT,
    against: Location | None = None,
    markdown: Location | None = None,
    junit: Location | None = None,
    force: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **model: Unpack[ModelOptions],
) -> Verdict:
    """Judge an adapter or a merged folder against its base, and record the verdict.

    Returns a pass. Raises `GateRefusedError` or `GateInconclusiveError` for anything else.
    """
    asked: list[tuple[Location | None, Format]] = [
        (markdown, markdown_format),
        (junit, junit_format),
    ]
    reports = [Report(Path(path).expanduser(), kind) for path, kind in asked if path is not None]
    if len({report.path.absolute() for report in reports}) < len(reports):
        raise UsageError("--markdown and --junit need a file each.")
    with io_errors(), Workers() as workers, ExitStack() as cleanup:
        for report in reports:
            report.prepare(force)
        loaded = open_suite(suite)
        loaded.require_margins()
        opener, evidence = Opener(workers, cleanup, **model), Evidence()
        candidate = opener.open(reference)
        assert candidate.base is not None
        subjects = [candidate.base, candidate]
        release = None if against is None else opener.release(against)
        if release and release.key != candidate.key:
            subjects.append(release)
        evaluator = Evaluator(loaded, evidence, Options(device, trust_remote_code, progress))
        verdict = verdicts.decide(loaded, *evaluator.runs(subjects))
        vacant = None if against is None or release else str(against)
        verdict = replace(verdict, sources=list(candidate.sources), vacant=vacant)
        if not candidate.has_chosen_start:
            evidence.record(candidate, verdict)
        for report in reports:
            report.write(verdict)
    if verdict.verdict == "pass":
        return verdict
    raise (GateRefusedError if verdict.verdict == "refuse" else GateInconclusiveError)(verdict)

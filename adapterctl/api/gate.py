"""The ``gate`` verb."""

from typing import Unpack

from adapterctl.api.choices import ModelOptions
from adapterctl.api.judging import Judge, Terms
from adapterctl.api.promotion import open_to_run
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.errors import InconclusiveError, RefusedError, io_errors
from adapterctl.evaluation import suites
from adapterctl.evaluation.evaluator import Options
from adapterctl.evaluation.verdicts import Verdict
from adapterctl.parallel import Progress
from adapterctl.reports import files, wording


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
    html: Location | None = None,
    force: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **model: Unpack[ModelOptions],
) -> Verdict:
    """Judge an adapter or a merged folder against its base, and record the verdict.

    Returns a pass. Raises `GateRefusedError` or `GateInconclusiveError` for anything else.
    """
    with io_errors():
        reports = files.prepared(force, markdown=markdown, junit=junit, html=html)
        options = Options(device, trust_remote_code, progress)
        terms = Terms(open_to_run(suite, trust_remote_code), against, options, model)
        verdict = Judge(terms).decide(reference)
        for report in reports:
            report.write(verdict)
    if verdict.verdict == "pass":
        return verdict
    raise (GateRefusedError if verdict.verdict == "refuse" else GateInconclusiveError)(verdict)

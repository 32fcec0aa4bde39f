"""Judge one candidate, and record the verdict. `gate` does it once, and a fleet run many times."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from adapterctl.api import matching, sources
from adapterctl.api.choices import ModelOptions
from adapterctl.api.evidence import Evidence
from adapterctl.api.subjects import SubjectFinder
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.errors import UsageError
from adapterctl.evaluation import verdicts
from adapterctl.evaluation.evaluator import Evaluator, Options
from adapterctl.evaluation.suites import Suite
from adapterctl.evaluation.verdicts import Verdict
from adapterctl.parallel import Workers


@dataclass(frozen=True, slots=True)
class Terms:
    suite: Suite
    against: Location | None
    options: Options
    model: ModelOptions


class Judge:
    def __init__(self, terms: Terms) -> None:
        terms.suite.require_margins()
        self._terms, self._evidence = terms, Evidence()
        self._evaluator = Evaluator(terms.suite, self._evidence, terms.options)

    def decide(self, reference: Location) -> Verdict:
        against = _release_for(reference, self._terms.against)
        with Workers() as workers, ExitStack() as cleanup:
            finder = SubjectFinder(workers, cleanup, **self._terms.model)
            candidate = finder.open(reference)
            assert candidate.base is not None
            subjects = [candidate.base, candidate]
            release = None if against is None else finder.release(against)
            if release and release.key != candidate.key:
                subjects.append(release)
            verdict = verdicts.decide(self._terms.suite, *self._evaluator.runs(subjects))
            vacant = None if against is None or release else str(against)
            verdict = replace(verdict, sources=list(candidate.sources), vacant=vacant)
            if not candidate.has_chosen_start:
                # A verdict on a folder reaches its versions by their base's fingerprint.
                matching.fill_fingerprints(candidate.digest, candidate.checkpoint, workers)
                self._evidence.record(candidate, verdict)
        return verdict


def _release_for(candidate: Location, against: Location | None) -> Location | None:
    """``@ALIAS`` is that alias of the candidate's own name."""
    if not (isinstance(against, str) and against.startswith("@")):
        return against
    if version := sources.in_registry(candidate):
        return version.name + against
    raise UsageError(f"{candidate} has no name in the registry, so write --against NAME{against}.")

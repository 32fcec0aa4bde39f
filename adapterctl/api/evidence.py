"""Keep scores and verdicts in the registry, under the content that they are about."""

from dataclasses import asdict

from adapterctl.adapters.provenance import Training
from adapterctl.documents import digest_of
from adapterctl.evaluation.scores import Scores
from adapterctl.evaluation.subjects import Subject
from adapterctl.evaluation.verdicts import Verdict
from adapterctl.registry import bases, references, results, verdicts, versions
from adapterctl.registry.database import Database
from adapterctl.registry.values import Result


class Evidence:
    def __init__(self) -> None:
        self._database = Database()

    def find(self, subject: Subject, key: str) -> Scores | None:
        with self._database.reading() as session:
            stored = results.find(session, digest_of([subject.key, key]))
        return None if stored is None else Scores.from_bytes(stored)

    def keep(self, subject: Subject, key: str, task: str, scores: Scores) -> None:
        for name in (task, *scores.metrics):
            references.check_text(name, "The name of a task or metric")
        result = Result(task, scores.metrics, len(scores.items) or None, scores.origin)
        key, stored = digest_of([subject.key, key]), scores.to_bytes()
        with self._database.writing() as session:
            results.put(session, key, _about(subject), result, stored)

    def record(self, subject: Subject, verdict: Verdict) -> None:
        found = (verdict.suite, verdict.suite_digest, verdict.verdict, asdict(verdict))
        with self._database.writing() as session:
            # A verdict is filed under the base's weights. Reached with some other config for them,
            # it would stand as evidence about a version that was never run.
            rows = versions.with_digest(session, subject.digest)
            pins = [bases.pin_of(r.base) for r in rows if r.base.fingerprint == subject.fingerprint]
            if not pins or not all(pin.conflicts(subject.checkpoint.config) for pin in pins):
                verdicts.record(session, _about(subject), *found)


def _about(subject: Subject) -> results.Subject:
    """A merged folder has other bytes than its adapter, so its scores are not the adapter's."""
    quantisation = results.quantisation_of(Training(subject.trained_on, "").as_json())
    if subject.base is None:
        return results.Subject(None, subject.fingerprint, quantisation)
    return results.Subject(subject.digest, subject.base.fingerprint, quantisation)

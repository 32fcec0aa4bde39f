"""Keep scores and verdicts in the registry, under the content that they are about."""

from dataclasses import asdict

from sqlalchemy import Connection

from adapterctl.adapters.provenance import Training
from adapterctl.documents import digest_of
from adapterctl.evaluation.scores import Scores
from adapterctl.evaluation.subjects import Subject
from adapterctl.evaluation.verdicts import Verdict
from adapterctl.registry import bases, references, results, tokenizers, verdicts, versions
from adapterctl.registry.database import Database
from adapterctl.registry.values import Result


class Evidence:
    def __init__(self) -> None:
        self._database = Database()

    def find(self, subject: Subject, key: str) -> Scores | None:
        with self._database.reading() as connection:
            stored = results.find(connection, digest_of([subject.key, key]))
        return None if stored is None else Scores.from_bytes(stored)

    def keep(self, subject: Subject, key: str, task: str, scores: Scores) -> None:
        for name in (task, *scores.metrics):
            references.check_text(name, "The name of a task or metric")
        result = Result(task, scores.metrics, len(scores.items) or None, scores.origin)
        key, stored = digest_of([subject.key, key]), scores.to_bytes()
        with self._database.writing() as connection:
            results.put(connection, key, _about(connection, subject), result, stored)

    def record(self, subject: Subject, verdict: Verdict) -> None:
        found = (verdict.suite, verdict.suite_digest, verdict.verdict, asdict(verdict))
        with self._database.writing() as connection:
            verdicts.record(connection, _about(connection, subject), *found)


def _about(connection: Connection, subject: Subject) -> results.Subject:
    """A merged folder has other bytes than its adapter, so its scores are not the adapter's."""
    quantisation = results.quantisation_of(Training(subject.trained_on, "").as_json())
    config, tokenizer = subject.checkpoint.config, tokenizers.of_checkpoint(subject.checkpoint)
    behaviour = bases.behaviour_of(config, tokenizer)
    if subject.base is None:
        return results.Subject(None, subject.fingerprint, behaviour, quantisation)
    # A copy of a version's base that was saved again spells out more of the same settings.
    is_its_own = subject.ingredient is not None and subject.ingredient.mismatch is None
    for row in versions.with_digest(connection, subject.digest):
        if row.label == subject.label and is_its_own:
            behaviour = row.behaviour
    return results.Subject(subject.digest, subject.base.fingerprint, behaviour, quantisation)

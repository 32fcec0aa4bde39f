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
            results.put(connection, key, _about(connection, subject)[0], result, stored)

    def record(self, subject: Subject, verdict: Verdict) -> None:
        found = (verdict.suite, verdict.suite_digest, verdict.verdict, asdict(verdict))
        with self._database.writing() as connection:
            for about in _about(connection, subject):
                verdicts.record(connection, about, *found)


def _about(connection: Connection, subject: Subject) -> list[results.Subject]:
    """On its base as each version of it knows that, its own first; and as the base is here.

    A merged folder has other bytes than its adapter, so its scores are not the adapter's.
    """
    quantisation = results.quantisation_of(Training(subject.trained_on, "").as_json())
    config, tokenizer = subject.checkpoint.config, tokenizers.of_checkpoint(subject.checkpoint)
    behaviour = bases.behaviour_of(config, tokenizer)
    if subject.base is None:
        return [results.Subject(None, subject.fingerprint, behaviour, quantisation)]
    # A copy of a version's base that was saved again spells out more of the same settings.
    fingerprint, known = subject.base.fingerprint, []
    found = versions.with_digest(connection, subject.digest)
    for row in sorted(found, key=lambda row: row.label != subject.label):
        pin, own = bases.pin_of(connection, row), versions.files_of(connection, row)
        used = tokenizers.inherited(tokenizer, [file.name for file in own])
        is_other = pin.conflicts(config) or pin.tokenizer_conflicts(used)
        if row.fingerprint in (None, fingerprint) and not is_other:
            known.append(row.behaviour)
    return [
        results.Subject(subject.digest, fingerprint, one, quantisation)
        for one in dict.fromkeys([*known, behaviour])
    ]

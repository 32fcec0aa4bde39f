"""Get models' scores on a suite: the stored ones, and the rest by running the models."""

import functools
import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from adapterctl.checkpoints.layout import Role
from adapterctl.documents import digest_of
from adapterctl.errors import InconclusiveError, InputError
from adapterctl.evaluation.harness import Catalogue
from adapterctl.evaluation.scores import DamagedScoresError, Scores
from adapterctl.evaluation.settings import Harness, Recorded
from adapterctl.evaluation.subjects import Subject, is_causal
from adapterctl.evaluation.suites import Suite, Task
from adapterctl.evaluation.verdicts import Run
from adapterctl.parallel import Progress

if TYPE_CHECKING:
    from adapterctl.runtime.hosting import Host
    from adapterctl.runtime.language import LanguageModel

_SCORING = 1  # Raise it when a change to the code changes scores, so that none is used again.


@functools.cache
def _scorer() -> list[object]:
    """A release of transformers can change a model, and that must not be blamed on an adapter."""
    return [_SCORING, importlib.metadata.version("transformers").split(".")[:2]]


class Store(Protocol):
    def find(self, subject: Subject, key: str) -> Scores | None: ...

    def keep(self, subject: Subject, key: str, task: str, scores: Scores) -> None: ...


def recorded_key(name: str) -> str:
    """Scores from elsewhere bring no data to digest. Their items are checked on pairing."""
    return digest_of(["recorded", name])


@dataclass(frozen=True, slots=True)
class Options:
    device: str = "auto"
    trust_remote_code: bool = False
    progress: Progress | None = None
    keeps_base: bool = False  # For one adapter after another.


class Evaluator:
    def __init__(self, suite: Suite, store: Store, options: Options) -> None:
        self._tasks, self._store, self._options = suite.tasks, store, options
        harnessed = [task for task in suite.tasks if isinstance(task.settings, Harness)]
        catalogue = Catalogue()
        self._harnessed = {task.name: catalogue.load(task) for task in harnessed}
        self._found: dict[tuple[str, str], Scores] = {}
        self._host: Host | None = None

    def runs(self, subjects: Sequence[Subject]) -> list[Run]:
        """Every subject's scores on every task. Give a base before its adapters."""
        # In a fleet, a base's scores serve the next adapter too. Recorded ones may be replaced.
        keys = {subject.key for subject in subjects}
        self._found = {k: s for k, s in self._found.items() if k[0] in keys and s.origin == "run"}
        self._require_recorded(subjects)
        self.measure(subjects)
        return [self._run(subject) for subject in subjects]

    def _run(self, subject: Subject) -> Run:
        found = [scores for task in self._tasks if (scores := self.find(subject, task))]
        return Run(subject.label, subject.digest, found, subject.is_untrained)

    def find(self, subject: Subject, task: Task) -> Scores | None:
        key = (subject.key, self._key(task))
        if key not in self._found and (stored := self._stored(subject, task)):
            self._found[key] = stored
        return self._found.get(key)

    def _stored(self, subject: Subject, task: Task) -> Scores | None:
        try:
            return self._store.find(subject, self._key(task))
        except DamagedScoresError as error:
            if not isinstance(task.settings, Recorded):
                return None  # They are worked out again, and replaced.
            raise InputError(
                f"Can't use the scores of {subject.label} on {task.name}.",
                [error.summary],
                "Store them again with `adapterctl eval record` or `eval import`.",
            ) from error

    def _key(self, task: Task) -> str:
        if isinstance(task.settings, Recorded):
            return recorded_key(task.settings.source)
        if loaded := self._harnessed.get(task.name):  # Its own code is in the task's files.
            return digest_of([_scorer(), task.digest, loaded.digest])
        return digest_of([_scorer(), task.digest])

    def _require_recorded(self, subjects: Sequence[Subject]) -> None:
        if lacking := [
            f"{subject.label} has none for {task.settings.source}."
            for task in self._tasks
            if isinstance(task.settings, Recorded)
            for subject in subjects
            if not self.find(subject, task)
        ]:
            raise InconclusiveError(
                "The suite needs scores that have not been recorded.",
                lacking,
                "Store them with `adapterctl eval record` or `eval import`; "
                "for an adapter's base, add --baseline.",
            )

    def measure(self, subjects: Sequence[Subject]) -> None:
        """Score and store whatever is not stored yet, a task at a time."""
        runnable = [task for task in self._tasks if not isinstance(task.settings, Recorded)]
        waiting = [s for s in subjects if not all(self.find(s, task) for task in runnable)]
        if not waiting:
            return
        for subject in reversed(waiting):
            _require_causal(subject)
        from adapterctl.evaluation.opening import reference_to
        from adapterctl.runtime.hosting import Host
        from adapterctl.runtime.language import LanguageModel
        from adapterctl.runtime.loading import inference

        host = self._host = self._host or Host(self._options.device, self._options.keeps_base)
        references = [reference_to(s, self._options.trust_remote_code) for s in waiting]
        for subject, reference in zip(waiting, references, strict=True):
            with inference():
                opened = host.open(reference, subject.files)
            subject.checkpoint.check_unchanged()  # Or its key would name other weights.
            model = LanguageModel(subject.label, *opened, self._options.progress)
            for task in (task for task in runnable if not self.find(subject, task)):
                with inference():
                    scores = self._score(subject, model, task)
                self._store.keep(subject, self._key(task), task.name, scores)
                self._found[subject.key, self._key(task)] = scores
            del opened, model  # So that two models are never in memory together.

    def _score(self, subject: Subject, model: "LanguageModel", task: Task) -> Scores:
        from adapterctl.evaluation.measuring import measure

        if loaded := self._harnessed.get(task.name):
            return loaded.measure(model)
        if subject.base is None:
            return measure(model, task, None)
        # A release on some other base is not worth scoring that base for. It goes without KL.
        return measure(model, task, self.find(subject.base, task) or Scores(origin="run"))


def _require_causal(subject: Subject) -> None:
    role = subject.ingredient.adapter.role if subject.ingredient else Role("CAUSAL_LM")
    if not is_causal(subject.checkpoint.config, role):
        raise InputError(
            f"{subject.label} is not a causal language model, so this suite can't score it.",
            hint="Store its scores with `adapterctl eval record`, gate it on a suite of recorded "
            "tasks, and make that an alias's suite with `adapterctl protect ALIAS --suite FILE`.",
        )

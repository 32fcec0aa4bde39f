"""Load lm-eval's tasks, and know them by their documents and settings."""

import contextlib
import json
import os
import random
import weakref
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from adapterctl.documents import digest_of, unpacked
from adapterctl.errors import AdapterctlError, InputError, install_hint
from adapterctl.evaluation import imported
from adapterctl.evaluation.scores import Scores
from adapterctl.evaluation.settings import Harness
from adapterctl.evaluation.suites import Task

if TYPE_CHECKING:
    from adapterctl.runtime.language import LanguageModel

_PYTHON_SEED, _OTHER_SEED = 0, 1234  # lm-eval's defaults.


class Catalogue:
    """lm-eval's tasks. Listing its own takes seconds, so that is done once, and only if needed."""

    def __init__(self) -> None:
        self._own: Any = None

    def load(self, task: Task) -> "LoadedTask":
        if find_spec("lm_eval") is None:
            raise InputError(
                "The suite has lm-eval tasks, and lm-eval is not installed.",
                hint=install_hint("lm-eval"),
            )
        # datasets would report each load to a counter on the web, even of a local file.
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from lm_eval.tasks import TaskManager

        assert isinstance(task.settings, Harness)
        name = task.settings.source
        with contextlib.ExitStack() as cleanup, _running(name):
            folder = cleanup.enter_context(unpacked(task.files))
            with _working_in(folder) if task.files else contextlib.nullcontext():
                if task.files:
                    manager = TaskManager(include_path=folder, include_defaults=False)
                else:
                    manager = self._own = self._own or TaskManager()
                if name not in manager.all_tasks:
                    raise InputError(
                        f"There is no task {name} in {task.settings.include or 'lm-eval'}.",
                        hint="`lm-eval ls tasks` lists its own. For yours, set include.",
                    )
                loaded = LoadedTask(task.settings, task.chat, manager.load(name))
            weakref.finalize(loaded, cleanup.pop_all().close)  # It reads its files as it runs.
        return loaded


class LoadedTask:
    def __init__(self, settings: Harness, chat: bool, loaded: Any) -> None:
        import lm_eval

        self._settings, self._chat, self._loaded = settings, chat, loaded
        contents = []
        for leaf in loaded["tasks"].values():
            own = leaf.get_config("num_fewshot")
            # As in lm-eval, a task that sets its shots to 0 takes none.
            shots = (own or 0) if settings.shots is None or own == 0 else settings.shots
            leaf.set_config(key="num_fewshot", value=shots)
            documents = [list(leaf.eval_docs), list(leaf.fewshot_docs()) if shots else []]
            described = imported.settings_digest(leaf.dump_config())
            contents.append([described, digest_of(json.dumps(documents, default=str))])
        self.digest = digest_of([lm_eval.__version__, chat, settings.limit, sorted(contents)])

    def measure(self, model: "LanguageModel") -> Scores:
        from lm_eval.evaluator import evaluate

        from adapterctl.evaluation.backend import Backend

        name, leaves, backend = self._settings.source, self._loaded["tasks"], Backend(model)
        for leaf in leaves.values():
            leaf.set_fewshot_seed(_OTHER_SEED)
        with _running(name):
            results = evaluate(
                lm=backend,
                task_dict=self._loaded,
                limit=self._settings.limit,
                bootstrap_iters=0,
                apply_chat_template=self._chat,
                fewshot_as_multiturn=True,
            )
        scores = imported.to_scores(results, results["samples"], name, list(leaves), "run")
        return replace(scores, logprobs=np.concatenate([scores.logprobs, *backend.witnessed]))


@contextlib.contextmanager
def _running(name: str) -> Iterator[None]:
    """Some tasks shuffle their choices with the global generators, so those are seeded."""
    states = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_OTHER_SEED)
    try:
        yield
    except (AdapterctlError, MemoryError):
        raise
    except Exception as error:  # A task's own code can raise anything.
        raise InputError(
            f"lm-eval could not run {name}.", [f"{type(error).__name__}: {error}"]
        ) from error
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """A relative path then names a file that the suite's digest covers.

    The folder is new each time, so what datasets caches of it is kept there, and goes with it.
    """
    from datasets import config

    before, config.HF_DATASETS_CACHE = config.HF_DATASETS_CACHE, folder / ".datasets"
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        config.HF_DATASETS_CACHE = before

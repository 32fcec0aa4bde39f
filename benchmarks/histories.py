"""Fill a registry with different versions, for `report`.

Each has sizes of its own for every module, a tag, a note, a parent, and a verdict under the general
suite on made-up scores. The first is really added. The others are written straight to the database,
since a report reads no weights.
"""

from dataclasses import asdict, replace

import numpy as np

import adapterctl
from adapterctl.evaluation.scores import Scores, Series
from adapterctl.evaluation.suites import load_suite
from adapterctl.evaluation.verdicts import Run, decide
from adapterctl.registry import aliases, results, sizes, verdicts, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import parse
from adapterctl.registry.values import File, Parent, Result

WEIGHTS = "adapter_model.safetensors"
EACH = 10


def made_up(suite, random, harm):
    """A model's scores on each task. Those with no harm are the base's."""
    for number, task in enumerate(suite.tasks):
        found, items = task.settings, [str(n) for n in range(len(task.items))]
        start = np.random.default_rng(number).uniform(0.5, 2, len(items))
        loss = start + harm * found.max_drop * random.normal(1, 2, len(items))
        series = {found.metric: Series.of(-loss if found.rises else loss)}
        others = {"acc": 0.6 - harm / 20, "acc_norm": 0.6 - harm / 25} if found.rises else {}
        excerpts = ["An item's text, of about the length that the gate keeps. " * 2] * len(items)
        others["kl"] = harm / 10
        yield Scores(origin="run", items=items, excerpts=excerpts, series=series, summaries=others)


def judge(connection, row, suite, random):
    base = Run("base", row.fingerprint, list(made_up(suite, random, 0)))
    run = Run(row.label, row.digest, list(made_up(suite, random, random.exponential(0.5))))
    subject, verdict = results.subject_of(row), decide(suite, base, run)
    for task, scores in zip(suite.tasks, run.scores, strict=True):
        result = Result(task.name, scores.metrics, len(scores.items))
        results.put(connection, f"{row.digest} {task.name}", subject, result)
    verdicts.record(connection, subject, suite.name, suite.digest, verdict.verdict, asdict(verdict))


def fill(folder, base, adapter, total):
    random, suite = np.random.default_rng(0), load_suite("general")
    with adapterctl.Registry(folder / "registry.db") as registry:
        registry.add(adapter, "adapter-0", base=base)
        with Database().writing() as connection:
            row = versions.resolve(connection, parse("adapter-0"))
            (draft,) = versions.drafts_of(connection, [row])
            norms = sizes.of_versions(connection, [row.id])[row.id]
            config = [file for file in versions.files_of(connection, row) if file.name != WEIGHTS]
            for number in range(total):
                if number:
                    file = File(WEIGHTS, random.bytes(32).hex(), (adapter / WEIGHTS).stat().st_size)
                    parents = [Parent(row.digest, row.label)]
                    new = replace(draft, digest=file.sha256, parents=parents)
                    name = f"adapter-{number // EACH}"
                    row = versions.insert(connection, name, new, [*config, file])
                    sizes.put(
                        connection, row, {n: v * random.uniform(0.5, 2) for n, v in norms.items()}
                    )
                versions.annotate(connection, row, {"team": f"team-{number % 7}"}, f"Run {number}.")
                judge(connection, row, suite, random)
                aliases.promote(connection, row, "staging")

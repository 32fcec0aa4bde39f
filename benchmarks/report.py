"""Time `report` on a registry of 1,000 different versions.

Each version has sizes of its own for every linear layer of SmolLM2-135M-Instruct, a tag, a note,
a parent, and a verdict under the general suite on made-up scores. The first is really added. The
others are written straight to the database, since a report reads no weights.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

import adapterctl
from adapterctl.evaluation.scores import Scores, Series
from adapterctl.evaluation.suites import load_suite
from adapterctl.evaluation.verdicts import Run, decide
from adapterctl.registry import aliases, results, sizes, verdicts, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import parse
from adapterctl.registry.values import File, Parent, Result
from benchmarks import inputs
from benchmarks.timing import side_by_side

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "adapter_model.safetensors"
EACH = 10
CLI = Path(sys.executable).with_name("adapterctl")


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


def judge(session, row, suite, random):
    base = Run(BASE, row.fingerprint, list(made_up(suite, random, 0)))
    run = Run(row.label, row.digest, list(made_up(suite, random, random.exponential(0.5))))
    subject, verdict = results.subject_of(row), decide(suite, base, run)
    for task, scores in zip(suite.tasks, run.scores, strict=True):
        result = Result(task.name, scores.metrics, len(scores.items))
        results.put(session, f"{row.digest} {task.name}", subject, result)
    verdicts.record(session, subject, suite.name, suite.digest, verdict.verdict, asdict(verdict))


def fill(folder, base, adapter, total):
    random, suite = np.random.default_rng(0), load_suite("general")
    with adapterctl.Registry(folder / "registry.db") as registry:
        registry.add(adapter, "adapter-0", base=base)
        with Database().writing() as session:
            row = versions.resolve(session, parse("adapter-0"))
            (draft,) = versions.drafts_of(session, [row])
            norms = sizes.of_versions(session, [row.id])[row.id]
            config = [file for file in versions.files_of(session, row) if file.name != WEIGHTS]
            for number in range(total):
                if number:
                    file = File(WEIGHTS, random.bytes(32).hex(), (adapter / WEIGHTS).stat().st_size)
                    parents = [Parent(row.digest, row.label)]
                    new = replace(draft, digest=file.sha256, parents=parents)
                    name = f"adapter-{number // EACH}"
                    row = versions.insert(session, name, new, [*config, file])
                    sizes.put(
                        session, row, {n: v * random.uniform(0.5, 2) for n, v in norms.items()}
                    )
                versions.annotate(session, row, {"team": f"team-{number % 7}"}, f"Run {number}.")
                judge(session, row, suite, random)
                aliases.promote(session, row, "staging")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir(), "adapterctl-bench")
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--versions", type=int, default=1000)
    parser.add_argument("--rank", type=int, default=8)
    arguments = parser.parse_args()
    work, total = arguments.work.absolute(), arguments.versions
    base = inputs.base(work, BASE)
    adapter = inputs.adapter(work, base, arguments.rank)
    home = work / f"report-{total}-r{arguments.rank}"
    inputs.once(home, lambda folder: fill(folder, base, adapter, total))
    os.environ["ADAPTERCTL_HOME"] = str(home)
    scratch = work / "report-scratch"

    command = [CLI, "report", "-o", scratch / "site"]
    found = side_by_side(
        {f"`report`, {total:,} versions": command}, scratch, [home], arguments.rounds
    )
    print("| Run | Seconds (range) | Peak MB |")
    print("|---|---|---|")
    for name, own in found.items():
        spread = f"{own.fastest:.1f}-{own.slowest:.1f}"
        print(f"| {name} | {own.seconds:.1f} ({spread}) | {own.megabytes:.0f} |")


if __name__ == "__main__":
    main()

"""Score adapters through adapterctl's public calls, which keep every score in the registry."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import yaml

import adapterctl
from benchmarks.calibration.training import BASE

PUBLIC_ROWS = 200
CHOICE = {"kind": "choice", "answer": "gold", "answer_as": "index"}
PUBLIC_TASKS = [
    {"name": "ARC-Easy", "data": "arc_easy_test.jsonl", "prompt": "{query}\nAnswer:", **CHOICE},
    {"name": "PIQA", "data": "piqa_validation.jsonl", "prompt": "{query}Answer:", **CHOICE},
    {
        "name": "LAMBADA",
        "data": "lambada_openai_test.jsonl",
        "kind": "text",
        "prompt": "{context}",
        "completion": " {continuation}",
    },
]


def public_suite(data, work):
    """Write the outside benchmarks as a suite. They have no margins: they are only reported."""
    tasks = [
        task | {"data": str(data.resolve() / task["data"]), "limit": PUBLIC_ROWS}
        for task in PUBLIC_TASKS
    ]
    path = work / "public.yaml"
    path.write_text(yaml.safe_dump({"tasks": tasks}))
    return path


@dataclass(frozen=True)
class Candidate:
    name: str
    folder: Path
    options: dict = field(default_factory=dict)  # How its base was quantised, if it was.

    def changes(self, suite):
        """For each task and metric, each item's score less the base's."""
        base, own = (
            adapterctl.eval_run(model, suite=suite, base=BASE, per_item=True, **self.options).tasks
            for model in (None, self.folder)
        )
        return {
            before.name: {m: column(after, m) - column(before, m) for m in before.metrics}
            for before, after in zip(base, own, strict=True)
        }

    def verdict(self):
        try:
            return adapterctl.gate(self.folder, base=BASE, **self.options)
        except (adapterctl.GateRefusedError, adapterctl.GateInconclusiveError) as error:
            return error.result


def column(task, metric):
    return np.array([row[metric] for row in task.per_item])

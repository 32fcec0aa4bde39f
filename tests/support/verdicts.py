"""Verdicts on made-up scores."""

import numpy as np

from adapterctl.evaluation.scores import Scores, Series
from adapterctl.evaluation.settings import Recorded
from adapterctl.evaluation.suites import Suite, Task
from adapterctl.evaluation.verdicts import Run, decide

START = np.random.default_rng(0).uniform(1, 2, 100)
NOISE = np.resize([0.1, -0.1], 100)


def scored(values, **fields):
    items = [str(number) for number in range(len(values))]
    defaults = {"origin": "recorded", "items": items, "excerpts": items}
    return Scores(series={"f1": Series.of(values)}, **defaults | fields)


def judge(base, candidate, release=None, name="task", label="candidate", **rule):
    tasks = [
        Task(Recorded(name=f"{name} {number}", kind="recorded", metric="f1", **rule))
        for number in range(len(base))
    ]
    runs = Run("base", "b" * 64, base), Run(label, "c" * 64, candidate)
    return decide(Suite("checks", tasks), *runs, release and Run("release", "r" * 64, release))

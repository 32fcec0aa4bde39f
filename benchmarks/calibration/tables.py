"""The calibration's results, as Markdown. Every change is the adapter's score less the base's."""

import numpy as np
from scipy.stats import skew, tstd

from benchmarks.calibration.training import BATCH
from benchmarks.page import table

MARKS = {"pass": "{}", "inconclusive": "{}?", "refuse": "**{}**"}


def recipes(trained):
    rows = [
        [
            recipe.name,
            "harmful" if recipe.harmful else "harmless",
            f"{recipe.learning_rate:g}",
            recipe.steps,
            recipe.rows or recipe.steps * BATCH,
            f"{losses['before']:.2f} to {losses['after']:.3f}",
        ]
        for recipe, losses in trained
    ]
    return table(["Adapter", "Meant as", "Learning rate", "Steps", "Rows", "Held-out loss"], rows)


def general(verdicts):
    tasks = next(iter(verdicts.values())).tasks
    rows = [
        ["the base's score", *(f"{task.baseline:.3f}" for task in tasks), ""],
        ["margin", *(f"{task.threshold:+g}" for task in tasks), ""],
    ]
    for name, found in verdicts.items():
        cells = [MARKS[task.verdict].format(f"{task.difference:+.3f}") for task in found.tasks]
        rows.append([name, *cells, found.verdict])
    return table(["Adapter", *(task.name for task in tasks), "Verdict"], rows)


def public(changes):
    """Accuracy in points, each with its standard error, and LAMBADA's word in nats."""

    def mean(values, spec):
        return f"{values.mean():+{spec}} ± {values.std(ddof=1) / len(values) ** 0.5:{spec}}"

    rows = []
    for name, tasks in changes.items():
        points = [100 * metrics["acc"] for metrics in tasks.values()]
        points.append(np.concatenate(points))
        word = mean(tasks["LAMBADA"]["loglikelihood"], ".2f")
        rows.append([name, *(mean(found, ".1f") for found in points), word])
    return table(["Adapter", *tasks, "All three", "LAMBADA, nats"], rows)


def spreads(tasks, harmless):
    """The largest of each figure. The margins and the simulation are built on these."""
    rows = []
    for task in tasks:
        sign = -1 if task.higher_is_better else 1
        losses = [sign * changes[task.name][task.metric] for changes in harmless]
        mean, deviation, skewness = (max(map(f, losses)) for f in (np.mean, tstd, skew))
        rows.append([task.name, task.items, f"{mean:.3f}", f"{deviation:.3f}", f"{skewness:.1f}"])
    return table(["Task", "Items", "Mean loss", "Standard deviation", "Skewness"], rows)

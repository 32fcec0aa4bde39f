"""The built-in general suite's items and margins, checked without a model."""

import json
from collections import Counter
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
import yaml
from scipy.stats import pearson3

from adapterctl.evaluation.scores import Scores, Series
from adapterctl.evaluation.suites import load_suite
from adapterctl.evaluation.verdicts import Run, decide

FOLDER = files("adapterctl") / "evaluation" / "builtin" / "general"
SUITE = yaml.safe_load((FOLDER / "suite.yaml").read_text(encoding="utf-8"))
TASKS = {task["name"]: task for task in SUITE["tasks"]}
# The mean, standard deviation and skewness of items' losses: the worst of each among the harmless
# adapters of docs/general-suite.md.
HARMLESS = {
    "questions": (0.016, 0.191, -0.2),
    "prose": (0.026, 0.035, 0.2),
    "code": (0.078, 0.097, 2.0),
    "languages": (0.043, 0.074, 1.4),
}
TOPICS = ["knowledge", "reasoning", "arithmetic", "instructions"]


def rows(name):
    lines = (FOLDER / TASKS[name]["data"]).read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def questions(topic):
    return [row for row in rows("questions") if row["topic"] == topic]


def wordings(name):
    templates = [TASKS[name].get(key, "") for key in ("prompt", "completion", "text")]
    return ["".join(templates).format(**row) for row in rows(name)]


def test_the_suite_says_that_it_is_model_labelled():
    assert "model-labelled" in SUITE["description"]


def test_every_data_file_belongs_to_a_task():
    shipped = {path.name for path in FOLDER.iterdir()} - {"suite.yaml"}
    assert shipped == {task["data"] for task in TASKS.values()}


@pytest.mark.parametrize("name", TASKS)
def test_a_task_is_large_enough_and_decides_on_a_continuous_score(name):
    assert len(rows(name)) >= 50
    assert TASKS[name]["metric"] in {"prob", "bits_per_byte"}
    assert TASKS[name]["max_drop"] > 0


def test_no_item_appears_twice():
    seen = Counter(" ".join(text.casefold().split()) for name in TASKS for text in wordings(name))
    assert [text for text, count in seen.items() if count > 1] == []


@pytest.mark.parametrize("topic", TOPICS)
def test_choices_are_distinct_and_the_answer_is_one_of_them(topic):
    for row in questions(topic):
        assert len(set(row["choices"])) == len(row["choices"]) >= 3, row
        assert all(choice and choice == choice.strip() for choice in row["choices"]), row
        assert row["answer"] in range(len(row["choices"])), row


@pytest.mark.parametrize("topic", TOPICS)
def test_answers_are_spread_evenly_over_positions(topic):
    counts = Counter(row["answer"] for row in questions(topic))
    assert len(counts) == len(questions(topic)[0]["choices"])
    assert max(counts.values()) - min(counts.values()) <= 1


@pytest.mark.parametrize("pick", [min, max])
@pytest.mark.parametrize("topic", TOPICS)
def test_picking_by_length_does_no_better_than_guessing(topic, pick):
    advantages = []
    for row in questions(topic):
        lengths = [len(choice) for choice in row["choices"]]
        picked = lengths[row["answer"]] == pick(lengths)
        advantages.append(picked / lengths.count(pick(lengths)) - 1 / len(lengths))
    assert abs(sum(advantages) / len(advantages)) < 0.1


def test_arithmetic_answers_follow_from_their_working():
    for row in questions("arithmetic"):
        result = eval(row["working"], {"__builtins__": {}})
        right = [i for i, choice in enumerate(row["choices"]) if float(choice) == result]
        assert right == [row["answer"]], row


def test_arithmetic_answers_are_spread_over_sizes():
    ranks = Counter(
        sorted(row["choices"], key=float).index(row["choices"][row["answer"]])
        for row in questions("arithmetic")
    )
    assert len(ranks) == 4
    assert max(ranks.values()) < 1.5 * min(ranks.values())


def share_that_passes(true_losses, trials):
    """The gate's own verdicts, on scores drawn for these tasks' real items and margins."""
    suite, rng = load_suite("general"), np.random.default_rng(0)
    suite = replace(suite, tasks=[task for task in suite.tasks if task.name in true_losses])
    drawn = []  # For each task: the base's scores, then each trial's.
    for task in suite.tasks:
        (_, deviation, skewness), rises = HARMLESS[task.name], task.settings.rises
        weights = np.array([1 if rises else len(item.endings[0].encode()) for item in task.items])
        shape, items = (trials, len(weights)), list(map(str, range(len(weights))))
        losses = pearson3.rvs(skewness, true_losses[task.name], deviation, shape, random_state=rng)
        values = [np.full(len(weights), 0.5), *(0.5 - losses if rises else 0.5 + losses)]
        blank, metric = Scores(origin="run", items=items, excerpts=items), task.settings.metric
        drawn.append([replace(blank, series={metric: Series(v, weights)}) for v in values])
    base, *candidates = (Run("model", "", scores) for scores in zip(*drawn, strict=True))
    return np.mean([decide(suite, base, run).verdict == "pass" for run in candidates])


def test_a_harmless_adapter_passes_at_least_nine_times_in_ten():
    assert share_that_passes({name: HARMLESS[name][0] for name in TASKS}, 1000) >= 0.9


@pytest.mark.parametrize("name", TASKS)
def test_a_true_loss_of_the_margin_passes_at_most_one_time_in_twenty(name):
    assert 0.005 < share_that_passes({name: TASKS[name]["max_drop"]}, 2000) <= 0.05

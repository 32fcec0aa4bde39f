"""The built-in general suite's items and margins, checked without a model."""

import json
from collections import Counter
from importlib.resources import files

import pytest
import yaml

FOLDER = files("adapterctl") / "evaluation" / "builtin" / "general"
SUITE = yaml.safe_load((FOLDER / "suite.yaml").read_text(encoding="utf-8"))
TASKS = {task["name"]: task for task in SUITE["tasks"]}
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

from dataclasses import replace

import numpy as np
import pytest

import adapterctl
from adapterctl.evaluation.scores import Scores, Series
from tests.support.verdicts import NOISE, START, judge, scored


@pytest.mark.parametrize(
    ("rule", "change", "wanted"),
    [
        ({"max_drop": 0.1}, -0.02, "pass"),
        ({"max_drop": 0.1}, -0.1, "inconclusive"),
        ({"max_drop": 0.1}, -0.2, "refuse"),
        ({"min_gain": 0.1}, 0.2, "pass"),
        ({"min_gain": 0.1}, 0.1, "inconclusive"),
        ({"min_gain": 0.1}, 0.02, "refuse"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_inside_passes_outside_refuses_and_across_is_open(rule, change, wanted, sign):
    after = scored(START + sign * (change + NOISE))
    verdict = judge([scored(START)], [after], higher_is_better=sign > 0, **rule)
    (task,) = verdict.tasks
    assert verdict.verdict == wanted
    assert task.interval[0] < sign * change < task.interval[1]
    assert bool(task.worst) == (wanted == "refuse")


def test_the_worst_items_are_those_that_lost_most_whatever_order_the_runs_are_in():
    after = START - 0.5
    after[[7, 3]] -= [2, 1]
    backwards = scored(after[::-1], items=scored(START).items[::-1])
    worst = judge([scored(START)], [backwards], max_drop=0.1).tasks[0].worst
    assert [(w.item, w.baseline) for w in worst[:2]] == [("7", START[7]), ("3", START[3])]


@pytest.mark.parametrize(("change", "settled"), [(-0.09, "pass"), (-0.11, "refuse")])
def test_an_open_task_is_settled_by_the_number_of_items_that_it_names(change, settled):
    def with_items(number):
        start, noise = np.resize(START, number), np.resize(NOISE, number)
        return judge([scored(start)], [scored(start + change + noise)], max_drop=0.1).tasks[0]

    needed = with_items(len(START)).items_needed
    assert (with_items(needed // 5).verdict, with_items(needed).verdict) == (
        "inconclusive",
        settled,
    )


def test_ten_tasks_at_their_margins_are_refused_no_more_often_than_one():
    rng = np.random.default_rng(0)
    verdicts = [
        judge(
            [scored(START)] * 10,
            [scored(rng.normal(START - 0.1, 0.2)) for _ in range(10)],
            max_drop=0.1,
        )
        for _ in range(200)
    ]
    uncorrected = [any(task.interval[1] < -0.1 for task in v.tasks) for v in verdicts]
    assert np.mean([v.verdict == "refuse" for v in verdicts]) <= 0.05 < 0.25 < np.mean(uncorrected)


def test_a_gain_on_one_task_does_not_pay_for_a_loss_on_another():
    after = [scored(START + 9 + NOISE), scored(START - 0.5 + NOISE), scored(START - 0.1 + NOISE)]
    assert judge([scored(START)] * 3, after, max_drop=0.1).verdict == "refuse"


@pytest.mark.parametrize(("moved", "wanted"), [(1e-4, "refuse"), (1e-2, "pass")])
def test_log_probabilities_within_noise_of_the_bases_are_refused(moved, wanted):
    before, after = (scored(START + shift, logprobs=shift - START) for shift in (0, moved))
    verdict = judge([before], [after], max_drop=0.1)
    assert (verdict.verdict, verdict.idle) == (wanted, wanted == "refuse")


def test_a_release_must_be_kept_up_with_but_not_beaten():
    def against(release):
        runs = [scored(START)], [scored(START + 1 + NOISE)], [scored(START + release)]
        return judge(*runs, min_gain=0.5, max_drop=0.1)

    assert against(1).verdict == "pass"
    behind = against(1.3)
    assert [behind.verdict, behind.tasks[0].verdict] == ["refuse", "pass"]


@pytest.mark.parametrize(("after", "wanted"), [(0.90, "pass"), (0.899, "refuse")])
def test_summaries_get_a_plain_threshold_and_say_so(after, wanted):
    runs = ([Scores(origin="recorded", summaries={"f1": value})] for value in (0.92, after))
    (task,) = judge(*runs, max_drop=0.02).tasks
    assert (task.verdict, task.evidence, task.interval) == (wanted, "summary", None)


def test_kl_warns_and_never_refuses():
    after = scored(START + NOISE, origin="run")
    after.series["kl"] = Series.of(START * 0 + 9)
    verdict = judge([scored(START)], [after], max_drop=0.1)
    assert (verdict.verdict, verdict.drifted) == ("pass", ["task 0"])


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_score_that_is_not_finite_is_refused(bad):
    assert judge([scored(START)], [scored([bad, *START[1:]])], max_drop=0.9).verdict == "refuse"


def test_one_item_settles_nothing():
    (task,) = judge([scored([0.5])], [scored([0.6])], max_drop=0.1).tasks
    assert (task.verdict, task.interval) == ("inconclusive", None)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (scored(START[:-1]), "Only base has 1 item: 99"),
        (Scores(origin="recorded", summaries={"f1": 1}), "Only base has 100 items"),
        (replace(scored(START), series={"f1": Series(START, 2 + 0 * START)}), "different units"),
        (replace(scored(START), protocol="5 shots"), "differ in their prompts, shots"),
        (replace(scored(START), series={"wer": Series.of(START)}), "no metric 'f1'"),
    ],
)
def test_runs_on_different_items_are_not_compared(other, cause):
    with pytest.raises(adapterctl.InputError, match=cause):
        judge([scored(START)], [other], max_drop=0.1)


def test_scores_survive_storage():
    scores = scored(START, logprobs=-START, summaries={"bleu": 3.5}, protocol="p")
    scores.series["perplexity"] = Series.per(START, np.arange(1, 101), exponential=True)
    again = Scores.from_bytes(scores.to_bytes())
    assert (again.metrics, again.items, again.protocol) == (scores.metrics, scores.items, "p")
    assert Scores.from_bytes(Scores(origin="recorded").to_bytes()).metrics == {}

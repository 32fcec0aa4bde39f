import json

import pytest
from click.testing import CliRunner

import adapterctl
from adapterctl.cli.group import verbs
from adapterctl.evaluation.recorded import read_items
from tests.support.language import write_rows, write_suite


@pytest.fixture
def vision(tiny, tmp_path):
    return tiny("vit").train(tmp_path / "vision").folder


def run(*arguments):
    return CliRunner().invoke(verbs, list(map(str, arguments)), catch_exceptions=False)


def test_a_vision_adapter_is_gated_on_its_owners_scores(vision, tmp_path):
    task = {"name": "photos", "kind": "recorded", "metric": "acc", "min_gain": 0.05}
    suite = write_suite(tmp_path, task)
    before = write_rows(tmp_path / "a.jsonl", [{"id": n, "acc": n >= 60} for n in range(200)])
    lines = [f"{n};{int(n >= 20)}" for n in reversed(range(200))]
    (after := tmp_path / "b.csv").write_text("\r\n".join(["ID;Acc", *lines]), "utf-8-sig")
    assert "200 items" in run("eval", "record", vision, "--task", "photos", "--items", after).stdout
    lacking = run("gate", vision, "--suite", suite)
    assert (lacking.exit_code, "--baseline" in lacking.stderr) == (4, True)
    printed = json.loads(run("gate", vision, "--suite", suite, "--json").stdout)
    assert (printed["verdict"], printed["tasks"]) == ("inconclusive", [])
    adapterctl.eval_record(vision, "photos", items=before, baseline=True)
    (found,) = adapterctl.gate(vision, suite=suite).tasks
    assert (found.baseline, found.candidate, found.evidence) == (0.7, 0.9, "paired")


def test_summaries_are_labelled_and_the_newest_counts(vision, tiny, tmp_path):
    task = {"name": "calls", "kind": "recorded", "metric": "WER", "max_drop": 0.01}
    suite, record = write_suite(tmp_path, task), ("eval", "record", "--task", "calls", "--score")
    run(*record, "wer=0.10", "--base", tiny("vit").folder)
    for score, code in (("wer=0.11", 0), ("wer=0.12", 3)):
        assert json.loads(run(*record, score, vision, "--json").stdout)["tasks"][0]["items"] is None
        done = run("gate", vision, "--suite", suite)
        assert (done.exit_code, "summary only" in done.stdout) == (code, True)
    assert [run(*record, bad, vision).exit_code for bad in ("wer=nan", "wer=x", "wer")] == [2] * 3


def test_a_margin_in_points_is_not_held_against_scores_that_are_shares(vision, tmp_path):
    suite = write_suite(tmp_path, {"name": "a", "kind": "recorded", "metric": "acc", "max_drop": 2})
    adapterctl.eval_record(vision, "a", scores={"acc": 0.9}, baseline=True)
    adapterctl.eval_record(vision, "a", scores={"acc": 0.1})
    with pytest.raises(adapterctl.InputError, match="not in percent"):
        adapterctl.gate(vision, suite=suite)
    adapterctl.eval_record(vision, "a", scores={"acc": 90}, baseline=True)
    adapterctl.eval_record(vision, "a", scores={"acc": 89})
    assert adapterctl.gate(vision, suite=suite).verdict == "pass"


def test_a_percentage_is_not_taken_for_a_gain_over_a_share(vision, tmp_path):
    task = {"name": "a", "kind": "recorded", "metric": "acc", "max_drop": 0.02}
    adapterctl.eval_record(vision, "a", scores={"acc": 0.9}, baseline=True)
    adapterctl.eval_record(vision, "a", scores={"acc": 55})
    with pytest.raises(adapterctl.InputError, match="in percent"):
        adapterctl.gate(vision, suite=write_suite(tmp_path, task))


def test_weights_make_a_corpus_rate_and_metrics_can_be_chosen(tmp_path):
    rows = [{"id": "a", "wer": 0.5, "weight": 2, "who": "x"}, {"id": "b", "wer": 0, "weight": 8}]
    assert read_items(write_rows(tmp_path / "s.jsonl", rows), ["WER"]).metrics == {"wer": 0.1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("acc\n1\n", "line 2, has no id"),
        ("id,acc\n1,1\n1,0\n", "line 3, has the same id as line 2"),
        ("id;f1\na;0,5\n", "line 2, has \"0,5\" in 'f1', where a number"),
        ("id,f1\na,\n", "line 2, .* where a number"),
        ("id,f1\na,nan\n", "line 2, .* where a number"),
        ("id,f1,label\na,1,cat\n", "--metric"),
        ("id,f1,weight\na,1,0\n", "line 2, has a weight"),
        ("id,f1\na,1\nb,1\nTotal,2\n", "line 4, looks like a row of totals"),
        ("id\na\n", "no scores"),
    ],
)
def test_a_bad_row_is_named(text, cause, tmp_path):
    (path := tmp_path / "scores.csv").write_text(text)
    with pytest.raises(adapterctl.InputError, match=f"(?s){cause}"):
        read_items(path)

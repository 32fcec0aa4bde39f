"""Agreement with lm-eval itself, running its tasks, and importing its files."""

import json
import math
import shutil
import sys

import datasets
import numpy as np
import pytest
import yaml

import adapterctl
from adapterctl.evaluation import imported
from adapterctl.evaluation.suites import load_suite
from tests.support.language import (
    choice_task,
    questions,
    run_lm_eval,
    talker,
    text_task,
    write_lm_eval_task,
    write_rows,
    write_suite,
)

ROWS = [row | {"word": "a", "opening": row["question"]} for row in questions()]
ROWS[0]["text"] = "the cat sat in rain " * 30  # Three windows long.
ROWS[1]["question"] = "<s>" + ROWS[1]["question"]
ROWS[2]["choices"] = ["a", "t", "e"]
QUIZ = {
    "doc_to_text": "{{question}}\nanswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
}
SHOT = {"num_fewshot": 1, "limit": 9}
WRITING = {"until": ["e", "7"], "max_gen_toks": 6}


@pytest.fixture(scope="module", autouse=True)
def _own_datasets_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        yield


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = write_rows(tmp_path_factory.mktemp("tasks") / "rows.jsonl", ROWS).parent
    write_lm_eval_task(folder, "quiz", "multiple_choice", ["acc", "acc_norm", "mcc"], **QUIZ)
    other = QUIZ | {"doc_to_text": "{{question}}"}
    write_lm_eval_task(folder, "bare", "multiple_choice", ["acc"], **other)
    passage = {"doc_to_text": "", "doc_to_target": "text"}
    rolling = ["bits_per_byte", "word_perplexity"]
    write_lm_eval_task(folder, "prose", "loglikelihood_rolling", rolling, **passage)
    ending = {"doc_to_text": "{{question}} ", "doc_to_target": "word"}
    write_lm_eval_task(folder, "ending", "loglikelihood", ["perplexity", "acc"], **ending)
    writing = {"doc_to_text": "{{opening}}", "doc_to_target": "word", "generation_kwargs": WRITING}
    write_lm_eval_task(folder, "writing", "generate_until", ["exact_match"], **writing)
    group = {"group": "both", "task": ["quiz", "bare"]}
    group["aggregate_metric_list"] = [{"metric": "acc", "weight_by_size": True}]
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


@pytest.fixture(scope="module")
def saved(base, harsh, tasks, tmp_path_factory):
    """What lm-eval writes for the base, and for an adapter."""
    folders = tmp_path_factory.mktemp("of-base"), tmp_path_factory.mktemp("of-adapter")
    for adapter, output in zip((None, harsh), folders, strict=True):
        run_lm_eval(base.folder, tasks, ["both", "prose", "ending"], adapter, output)
    return folders


def column(task, metric):
    return [row[metric] for row in task.per_item]


def assert_choices_agree(ours, samples):
    right = [row["filtered_resps"][int(row["target"])][0] for row in samples]
    every = [np.logaddexp.reduce([p for p, _ in row["filtered_resps"]]) for row in samples]
    np.testing.assert_allclose(column(ours, "loglikelihood"), right, atol=1e-3, rtol=0)
    np.testing.assert_allclose(
        column(ours, "logprob"), np.subtract(right, every), atol=1e-3, rtol=0
    )
    np.testing.assert_allclose(column(ours, "prob"), np.exp(np.subtract(right, every)), atol=1e-3)
    for metric in ("acc", "acc_norm"):
        assert column(ours, metric) == [row[metric] for row in samples]


@pytest.mark.parametrize(("chat", "adds_start"), [(False, True), (True, True), (False, False)])
def test_each_items_scores_are_lm_evals(chat, adds_start, tasks, tmp_path):
    base = talker(tmp_path / "base", adds_start)
    adapter = base.train(tmp_path / "adapter", size=0.2).folder
    names = ["quiz", "prose", "ending", "writing"]
    theirs = run_lm_eval(base.folder, tasks, names, adapter, apply_chat_template=chat)
    samples = theirs["samples"]
    written = [row["filtered_resps"][0].strip() for row in samples["writing"]]
    # With lm-eval's own text as the answer, each of ours must match.
    answered = [r | {"said": text} for r, text in zip(ROWS, written, strict=True) if text]
    write_rows(tmp_path / "said.jsonl", [*answered, answered[0] | {"said": "no"}])
    suite = write_suite(
        tmp_path,
        choice_task(),
        text_task(),
        text_task(name="ending", text=None, prompt="{question} ", completion="{word}"),
        {"name": "writing", "kind": "generate", "data": "said.jsonl", "prompt": "{opening}"}
        | {"answer": "said", "until": WRITING["until"], "max_tokens": 6},
        rows=ROWS,
        chat=chat,
    )
    quiz, prose, ending, writing = adapterctl.eval_run(adapter, suite=suite, per_item=True).tasks

    assert_choices_agree(quiz, samples["quiz"])
    for ours, found in (
        (prose, [row["bits_per_byte"][0] for row in samples["prose"]]),
        (ending, [row["perplexity"] for row in samples["ending"]]),
    ):
        np.testing.assert_allclose(column(ours, "loglikelihood"), found, atol=1e-3, rtol=0)
    wanted = theirs["results"]["prose"]["bits_per_byte,none"]
    assert prose.metrics["bits_per_byte"] == pytest.approx(wanted, abs=1e-5)
    assert column(writing, "exact_match") == [1] * len(answered) + [0]
    bare = adapterctl.eval_run(base=base.folder, suite=suite).tasks[0]
    assert abs(bare.metrics["loglikelihood"] - quiz.metrics["loglikelihood"]) > 0.01


def test_real_scores_are_lm_evals(shared, hub_model, tmp_path):
    model, data = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), shared / "eval"
    settings = QUIZ | {"doc_to_text": "{{query}}\nAnswer:", "doc_to_target": "gold"}
    arc = data / "arc_easy_test.jsonl"
    write_lm_eval_task(tmp_path, "arc", "multiple_choice", ["acc", "acc_norm"], arc, **settings)
    theirs = run_lm_eval(model, tmp_path, ["arc"], limit=4)
    task = choice_task(data=str(arc), prompt="{query}\nAnswer:", answer="gold", limit=4)
    ours = adapterctl.eval_run(base=model, suite=write_suite(tmp_path, task), per_item=True)
    assert_choices_agree(ours.tasks[0], theirs["samples"]["arc"])


def harnessed(name, tasks, **settings):
    return {"name": name, "kind": "lm-eval", "include": str(tasks), "max_drop": 0.5} | settings


def test_lm_evals_tasks_score_here_as_they_do_there(base, harsh, tasks, tmp_path):
    metrics = {"both": "acc", "prose": "bits_per_byte", "ending": "perplexity"}
    metrics |= {"writing": "exact_match"}
    shots = {name: int(name != "prose") for name in metrics}
    listed = [harnessed(n, tasks, metric=m, shots=shots[n], limit=9) for n, m in metrics.items()]
    ours = adapterctl.eval_run(harsh, suite=write_suite(tmp_path, *listed)).tasks
    theirs = run_lm_eval(base.folder, tasks, ["both", "ending", "writing"], harsh, **SHOT)[
        "results"
    ]
    theirs |= run_lm_eval(base.folder, tasks, ["prose"], harsh, limit=9)["results"]
    assert [task.items for task in ours] == [18, 9, 9, 9]
    for task, (name, metric) in zip(ours, metrics.items(), strict=True):
        assert task.metrics[metric] == pytest.approx(theirs[name][f"{metric},none"], rel=1e-4)


def test_so_do_they_as_a_conversation(base, tasks, tmp_path):
    suite = write_suite(tmp_path, harnessed("ending", tasks, shots=1, limit=9), chat=True)
    (ours,) = adapterctl.eval_run(base=base.folder, suite=suite).tasks
    theirs = run_lm_eval(base.folder, tasks, ["ending"], apply_chat_template=True, **SHOT)
    wanted = theirs["results"]["ending"]["perplexity,none"]
    assert ours.metrics["perplexity"] == pytest.approx(wanted, rel=1e-4)


def test_an_lm_eval_task_is_known_by_its_documents_and_its_code(base, tmp_path, loads):
    (tmp_path / "own").mkdir()
    suite, path = write_suite(tmp_path, harnessed("quiz", "own")), tmp_path / "outside.jsonl"
    write_lm_eval_task(tmp_path / "own", "quiz", "multiple_choice", ["acc"], path, **QUIZ)
    for code, rows, total in ((1, ROWS, 1), (1, ROWS, 1), (1, ROWS[1:], 2), (2, ROWS[1:], 3)):
        write_rows(path, rows)
        (tmp_path / "own" / "helpers.py").write_text(f"WEIGHT = {code}")
        assert adapterctl.eval_run(base=base.folder, suite=suite).tasks[0].items == len(rows)
        assert len(loads) == total


def test_a_task_that_lm_eval_lacks_or_would_cut_short_is_an_error(base, tasks, tmp_path):
    for task, cause in (
        (harnessed("quizz", tasks), "no task quizz"),
        (harnessed("quiz", tasks, shots=11), r"Document 0 of quiz needs \d+ tokens"),
    ):
        with pytest.raises(adapterctl.InputError, match=cause):
            adapterctl.eval_run(base=base.folder, suite=write_suite(tmp_path, task))


def test_without_lm_eval_the_standard_suite_says_how_to_install_it(gentle, monkeypatch):
    assert {"mmlu", "arc_challenge", "hellaswag"} <= {t.name for t in load_suite("standard").tasks}
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(adapterctl.InputError, match=r"pip install .*\[lm-eval\]"):
        adapterctl.gate(gentle, suite="standard")


def recorded(name, metric):
    return {"name": name, "kind": "recorded", "metric": metric, "max_drop": 0.05}


def test_imported_runs_are_paired_and_give_lm_evals_figures(harsh, saved, tmp_path, loads):
    adapterctl.eval_import(harsh, saved[0], baseline=True)
    found = {task.name: task for task in adapterctl.eval_import(harsh, saved[1]).tasks}
    reported = json.loads(next(saved[1].rglob("results_*")).read_text())["results"]
    assert {name: task.items for name, task in found.items()} == dict.fromkeys(reported, 12) | {
        "both": 24
    }
    listed = [
        ("prose", "bits_per_byte"),
        ("ending", "perplexity"),
        ("both", "acc"),
        ("quiz", "mcc"),
    ]
    with pytest.raises(adapterctl.GateRefusedError) as refused:
        adapterctl.gate(harsh, suite=write_suite(tmp_path, *(recorded(*task) for task in listed)))
    tasks = refused.value.result.tasks
    assert [task.evidence for task in tasks] == ["paired"] * 3 + ["summary"]
    for task in tasks:
        assert math.isclose(task.candidate, reported[task.name][f"{task.metric},none"])
    assert not loads


def test_swapped_runs_are_caught(harsh, saved):
    with pytest.raises(adapterctl.InputError, match="scores of the base"):
        adapterctl.eval_import(harsh, saved[0])
    with pytest.raises(adapterctl.InputError, match="not those of a base"):
        adapterctl.eval_import(harsh, saved[1], baseline=True)


def test_without_samples_it_is_a_summary_and_with_some_it_is_an_error(saved, tmp_path):
    copy = shutil.copytree(saved[0], tmp_path / "copy")
    samples = next(copy.rglob("samples_prose_*"))
    samples.write_text("".join(samples.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(adapterctl.InputError, match="12 items of prose; its samples hold 11"):
        imported.read_run(copy)
    samples.unlink()
    prose = imported.read_run(copy).scores["prose"]
    assert (prose.items, sorted(prose.summaries)) == ([], ["bits_per_byte", "word_perplexity"])
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(adapterctl.InputError, match="not as lm-eval"):
        imported.read_run(tmp_path / "other.json")


@pytest.mark.parametrize("other", [{"limit": 5}, {"num_fewshot": 1}])
def test_runs_with_other_settings_are_not_compared(other, base, harsh, tasks, saved, tmp_path):
    run_lm_eval(base.folder, tasks, ["ending"], output=tmp_path / "run", **other)
    adapterctl.eval_import(None, tmp_path / "run", base=base.folder)
    adapterctl.eval_import(harsh, saved[1])
    with pytest.raises(adapterctl.InputError, match="not scored alike"):
        adapterctl.gate(harsh, suite=write_suite(tmp_path, recorded("ending", "acc")))


def test_a_stored_suites_task_files_run_only_on_trust(gentle, tmp_path):
    folder, ran = write_rows(tmp_path / "tasks" / "rows.jsonl", ROWS).parent, tmp_path / "ran"
    write_lm_eval_task(folder, "quiz", "multiple_choice", ["acc"], **QUIZ)
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w').close()\nsame = lambda rows: rows\n")
    with (folder / "quiz.yaml").open("a") as file:
        file.write("process_docs: !function own.same\n")
    task = {"name": "quiz", "kind": "lm-eval", "include": "tasks", "max_drop": 0.9}
    registry = adapterctl.Registry()
    registry.protect("prod", suite=write_suite(tmp_path, task))
    registry.add(gentle, "support")
    for run in (
        lambda: registry.promote("support", "prod", run_gate=True),
        lambda: adapterctl.gate("support", suite="support@prod"),
        lambda: adapterctl.gate_many("support", suite="@prod"),
        lambda: adapterctl.eval_run("support", suite="@prod"),
    ):
        with pytest.raises(adapterctl.InputError, match=r"(?s)own\.py.*--trust-remote-code"):
            run()
    assert not ran.exists()
    registry.promote("support", "prod", run_gate=True, trust_remote_code=True)
    assert ran.exists()

"""The gate from end to end: stored scores, verdicts, the command, and promotion."""

import dataclasses
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

import adapterctl
from adapterctl.registry.database import Database
from tests.support.files import WEIGHTS, edit_json, edit_tensors, run_cli
from tests.support.language import (
    choice_task,
    questions,
    save_tokenizer,
    text_task,
    write_rows,
    write_suite,
)


@pytest.fixture
def suite(tmp_path):
    return write_suite(tmp_path, choice_task(max_drop=0.5), text_task())


def verdict_of(reference, **options):
    try:
        return adapterctl.gate(reference, **options)
    except (adapterctl.GateRefusedError, adapterctl.GateInconclusiveError) as error:
        return error.result


def test_a_refusal_names_the_task_its_worst_items_and_the_remedy(gentle, harsh, suite):
    assert adapterctl.gate(gentle, suite=suite).verdict == "pass"
    with pytest.raises(
        adapterctl.RefusedError, match=r"(?s)prose: .*replay.*learning rate"
    ) as error:
        adapterctl.gate(harsh, suite=suite)
    worst = error.value.result.tasks[1].worst
    assert len(worst) == 5
    assert all(item.candidate > item.baseline and item.text for item in worst)


@pytest.mark.parametrize("scale", [0, 1e-5])
@pytest.mark.parametrize("kind", ["text", "generate"])
def test_an_adapter_that_does_nothing_is_refused(scale, kind, gentle, tmp_path):
    folder = shutil.copytree(gentle, tmp_path / "idle")
    edit_tensors(
        folder / WEIGHTS, lambda ts: {n: t * scale if "lora_B" in n else t for n, t in ts.items()}
    )
    writing = {"name": "w", "kind": "generate", "data": "rows.jsonl", "prompt": "{question}"}
    task = text_task() if kind == "text" else writing | {"max_tokens": 1, "max_drop": 0.99}
    suite = write_suite(tmp_path, task)
    with pytest.raises(adapterctl.GateRefusedError, match="does nothing"):
        adapterctl.gate(folder, suite=suite)
    assert adapterctl.gate(gentle, suite=suite).verdict == "pass"


def test_scores_follow_content_and_not_paths_names_or_margins(base, gentle, suite, tmp_path, loads):
    first = adapterctl.gate(gentle, suite=suite)
    moved = shutil.copytree(base.folder, tmp_path / "moved")
    renamed = shutil.copytree(gentle, tmp_path / "renamed")
    other = write_suite(tmp_path / "other", text_task(name="new", metric="perplexity", max_drop=9))
    assert adapterctl.gate(renamed, suite=other, base=moved).digest == first.digest
    assert len(loads) == 1

    for number, change in enumerate(
        (
            lambda: edit_json(renamed / "adapter_config.json", lora_alpha=7),
            lambda: edit_json(moved / "config.json", rms_norm_eps=1e-3),
            lambda: save_tokenizer(moved, adds_start=False),
            lambda: save_tokenizer(moved, adds_start=False, chat="{{ messages[0].content }}"),
            lambda: edit_tensors(
                moved / "model.safetensors", lambda t: t["model.norm.weight"].neg_()
            ),
            lambda: write_rows(tmp_path / "other" / "rows.jsonl", [{"text": "a cat"}] * 2),
        ),
        2,
    ):
        change()
        verdict_of(renamed, suite=other, base=moved)
        assert len(loads) == number


def test_the_base_is_scored_once_for_all_its_adapters(gentle, harsh, suite, monkeypatch):
    from adapterctl.evaluation import measuring

    scored, measure = [], measuring.measure
    monkeypatch.setattr(
        measuring, "measure", lambda m, *a: scored.append(m.label) or measure(m, *a)
    )
    first, second = (verdict_of(adapter, suite=suite) for adapter in (gentle, harsh))
    assert scored == [
        label for label in (first.base, first.candidate, second.candidate) for _ in "12"
    ]
    assert second.tasks[1].kl > first.tasks[1].kl > 0


def test_damaged_scores_are_worked_out_again(gentle, suite, loads):
    first = adapterctl.gate(gentle, suite=suite)
    with closing(sqlite3.connect(Database().file)) as connection, connection:
        connection.execute("UPDATE results SET scores = substr(scores, 1, 500)")
    assert adapterctl.gate(gentle, suite=suite) == adapterctl.gate(gentle, suite=suite) == first
    assert len(loads) == 2


def test_a_large_task_has_its_kl_from_its_first_tokens(base, harsh, tmp_path, monkeypatch):
    rows = questions()
    whole, start = (
        verdict_of(harsh, suite=write_suite(tmp_path, text_task(limit=n))).tasks[0] for n in (12, 3)
    )
    tokens = sum(len(base.tokenizer.encode(row["text"])) for row in rows[:3])
    monkeypatch.setattr("adapterctl.evaluation.measuring.MAX_KL_TOKENS", tokens)
    monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "another"))
    (found,) = verdict_of(harsh, suite=write_suite(tmp_path, text_task())).tasks
    assert (found.candidate, found.kl) == pytest.approx((whole.candidate, start.kl), rel=1e-4)
    assert found.kl != pytest.approx(whole.kl, rel=1e-3)


def test_a_release_is_a_second_baseline(gentle, harsh, tmp_path):
    registry, suite = adapterctl.Registry(), write_suite(tmp_path, text_task(max_drop=0.05))
    registry.add(harsh, "support")
    registry.promote("support:1", "staging")
    found = adapterctl.gate(gentle, suite=suite, against="support@staging")
    (task,), alone = found.against_tasks, verdict_of("support:1", suite=suite).tasks[0]
    assert (found.against, task.baseline) == ("support:1", alone.candidate)
    assert task.interval[1] < 0
    assert verdict_of(harsh, suite=suite, against="support@staging").against is None


def test_the_first_release_has_none_to_beat_but_a_typo_drops_no_comparison(gentle, suite, tmp_path):
    adapterctl.Registry().add(gentle, "support")
    report = tmp_path / "gate.md"
    found = adapterctl.gate("support:1", suite=suite, against="support@prod", markdown=report)
    assert (found.against, found.vacant) == (None, "support@prod")
    assert "Nothing holds `support@prod` yet" in report.read_text()
    adapterctl.Registry().promote("support:1", "prod", override="the first")
    for typo in ("support@prdo", "suport@prod", "support@production"):
        with pytest.raises(adapterctl.InputError, match=r"no alias|suport"):
            adapterctl.gate("support:1", suite=suite, against=typo)


def test_a_pass_from_a_start_of_ones_own_choosing_moves_nothing(base, suite, tmp_path):
    trained = base.train(tmp_path / "pissa", size=4, init_lora_weights="pissa").folder
    nearly = shutil.copytree(trained, tmp_path / "nearly")
    edit_tensors(nearly / WEIGHTS, lambda ts: {n: t * 0.99999 for n, t in ts.items()})
    registry = adapterctl.Registry()
    registry.protect("prod", suite=suite)
    registry.add(trained, "support")
    assert adapterctl.gate("support:1", suite=suite, initial_adapter=nearly).verdict == "pass"
    with pytest.raises(adapterctl.InconclusiveError, match="no verdict"):
        registry.promote("support:1", "prod")


def test_promotion_needs_a_pass_under_the_aliass_own_suite(gentle, harsh, suite, tmp_path):
    registry = adapterctl.Registry()
    registry.protect("prod", suite=suite)
    adapterctl.gate(gentle, suite=suite)  # As a folder, before it is a version.
    registry.add(gentle, "support")
    registry.promote("support:1", "prod")
    assert {r.task for r in registry.show("support:1").results} == {"quiz", "prose"}

    registry.add(harsh, "support")
    adapterctl.gate("support:2", suite=write_suite(tmp_path / "lax", text_task(max_drop=99)))
    with pytest.raises(adapterctl.InconclusiveError, match="adapterctl gate support:2"):
        registry.promote("support:2", "prod")
    with pytest.raises(adapterctl.GateRefusedError):
        registry.promote("support:2", "prod", run_gate=True)
    assert registry.show("support@prod").version == 1


def test_a_pass_for_other_bytes_or_on_another_base_moves_nothing(
    base, gentle, suite, tmp_path, out
):
    registry, other = adapterctl.Registry(), shutil.copytree(base.folder, tmp_path / "other")
    registry.protect("prod", suite=suite)
    registry.add(gentle, "support")
    edit_json(other / "config.json", rms_norm_eps=1e-3)
    with pytest.raises(adapterctl.RefusedError, match="different config"):
        adapterctl.gate("support", suite=suite, base=other)
    adapterctl.gate("support", suite=suite, base=other, allow_base_mismatch=True)
    adapterctl.gate(gentle, suite=suite, base=other)
    adapterctl.gate("support", suite=suite, trained_on="nf4")
    adapterctl.merge("support", out)
    adapterctl.gate(out, suite=suite)
    with pytest.raises(adapterctl.InconclusiveError, match="no verdict"):
        registry.promote("support:1", "prod")
    registry.promote("support:1", "prod", run_gate=True)


def test_an_adapter_whose_outputs_overflow_is_refused_whatever_the_metric(base, tmp_path):
    adapter = base.train(tmp_path / "adapter", size=1e19).folder
    suite = write_suite(tmp_path, choice_task(metric="acc", max_drop=0.99))
    with pytest.raises(adapterctl.GateRefusedError, match="not a finite number"):
        adapterctl.gate(adapter, suite=suite)


def test_a_suite_with_no_margin_gates_nothing(gentle, tmp_path):
    with pytest.raises(adapterctl.InputError, match="max_drop or min_gain"):
        adapterctl.gate(gentle, suite=write_suite(tmp_path, text_task(max_drop=None)))


def test_the_command_exits_with_the_verdict_and_needs_no_torch_for_stored_scores(
    gentle, harsh, suite, tmp_path
):
    change = adapterctl.gate(gentle, suite=suite).tasks[1].difference
    margin = {"max_drop": change} if change > 0 else {"min_gain": -change}
    narrow = write_suite(tmp_path / "narrow", text_task(**margin))
    reports = ("--markdown", tmp_path / "new" / "gate.md", "--junit", tmp_path / "gate.xml")
    for code, adapter, used in ((0, gentle, suite), (3, harsh, suite), (4, gentle, narrow)):
        wanted = json.loads(json.dumps(dataclasses.asdict(verdict_of(adapter, suite=used))))
        arguments = ("gate", adapter, "--suite", used, "--json", *reports)
        done = run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert done.returncode == code
        assert json.loads(done.stdout).items() >= wanted.items()
        assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert all(str(adapter) in path.read_text() for path in reports[1::2])
    done = run_cli("gate", harsh, "--suite", suite)
    assert all(text in done.stdout for text in ("95% bounds", "refuse", "Worst items of prose"))


def test_a_report_replaces_only_a_report_and_never_outlives_its_run(gentle, suite, tmp_path):
    with pytest.raises(adapterctl.InputError, match="--force"):
        adapterctl.gate(gentle, suite=suite, markdown=suite)
    adapterctl.gate(gentle, suite=suite, markdown=tmp_path / "gate.md")
    with pytest.raises(adapterctl.InputError, match="no adapter"):
        adapterctl.gate(tmp_path / "absent", suite=suite, markdown=tmp_path / "gate.md")
    assert (tmp_path / "gate.md").read_text() == ""

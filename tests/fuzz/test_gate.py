"""Damaged suites, templates, rows and scores."""

import csv
import io
import json
import zipfile

import numpy as np
import pytest
import yaml
from hypothesis import strategies as st

from adapterctl.data import rows
from adapterctl.errors import InputError
from adapterctl.evaluation import imported, patterns, recorded
from adapterctl.evaluation.scores import Head, Scores, Series
from adapterctl.evaluation.settings import Recorded
from adapterctl.evaluation.suites import Suite, Task, load_suite
from adapterctl.evaluation.verdicts import Run, decide
from adapterctl.reports import junit, markdown
from tests.support.fuzzing import ODD_VALUES, damaged, damaged_json, fuzz, mutated, survives

ROWS = [{"q": f"q {n}", "choices": ["a", "b, c"], "answer": n, "in": {"x": "y"}} for n in (0, 1)]
ON_ROWS = {"data": "rows.jsonl", "prompt": "{q}"}
SUITE = {
    "chat": False,
    "tasks": [
        {"name": "a", "kind": "choice", "max_drop": 0.1, "choices": "choices", **ON_ROWS},
        {"name": "b", "kind": "text", "completion": " {in.x}", "limit": 1, **ON_ROWS},
        {"name": "c", "kind": "generate", "answer_extract": r"\d", "until": ["x"], **ON_ROWS},
        {"name": "d", "kind": "recorded", "metric": "f1", "higher_is_better": True},
        {"name": "e", "kind": "lm-eval", "shots": 1},
    ],
}
CELLS = ("[b'a', 1]", "[{1}, 2]", "[1j, ...]", f"[0x{'f' * 5000}, 1]", "[" * 300, "-" * 9999 + "1")
ITEMS = [{"id": n, "acc": n / 4, "weight": 2, "text": "t"} for n in range(3)]
TIME = "2025-01-01T00-00-00.1"
RESULTS = {
    "results": {"all": {"acc,none": 0.5}, "quiz": {"acc,none": 0.5, "perplexity,none": 2.0}},
    "group_subtasks": {"all": ["quiz"]},
    "configs": {"quiz": {"output_type": "loglikelihood"}},
    "n-samples": {"quiz": {"effective": 2}},
    "config": {"model_args": {"pretrained": "model"}},
}
SAMPLES = [
    {"doc_id": n, "doc_hash": "d", "target_hash": "t", "filter": "none", "acc": n}
    | {"metrics": ["acc", "perplexity"], "perplexity": -0.5, "resps": [[["-0.5", "False"]]]}
    | {"arguments": {"gen_args_0": {"arg_0": "q"}}}
    for n in (0, 1)
]
SCORES = Scores(
    origin="run",
    items=["a", "b"],
    excerpts=["x", "y"],
    series={"acc": Series.of([0, 1])},
    summaries={"f1": 0.5},
    logprobs=np.ones(2),
    head=Head("text", np.ones((2, 3), np.int32), np.ones((2, 3), np.float32)),
)


def as_table(found, delimiter=","):
    found = [row for row in found if isinstance(row, dict)] if isinstance(found, list) else []
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([*found[:1], *(r.values() for r in found)])
    return text.getvalue().encode(errors="replace")


def files_of(found):
    tables = mutated(found, ODD_VALUES + CELLS).map(as_table) | damaged(as_table(found))
    return st.one_of(
        st.tuples(st.just("rows.json"), damaged_json(found)),
        st.tuples(st.just("rows.jsonl"), damaged("\n".join(map(json.dumps, found)).encode())),
        st.tuples(st.just("rows.csv"), tables | damaged(as_table(found).replace(b",", b", "))),
        st.tuples(st.just("rows.tsv"), damaged(as_table(found, "\t"))),
    )


def loaded(folder, text):
    (folder / "suite.yaml").write_bytes(text)
    (folder / "rows.jsonl").exists() or (folder / "rows.jsonl").write_text(json.dumps(ROWS))
    found = survives(load_suite, folder, naming=folder)
    return survives(lambda: found.digest and found.files) if isinstance(found, Suite) else found


def judged(scores):
    """Whatever a reader takes must also go through storage, the statistics and the reports."""
    stored = Scores.from_bytes(scores.to_bytes())
    task = Task(Recorded(name="a", kind="recorded", metric="acc", max_drop=0.1))
    verdict = decide(Suite("s", [task]), Run("base", "b", [stored]), Run("new", "n", [scores]))
    return markdown.render(verdict), junit.render(verdict)


@fuzz(text=damaged_json(SUITE) | damaged(yaml.safe_dump(SUITE).encode()))
def test_a_damaged_suite(text, tmp_path):
    loaded(tmp_path, text)


@fuzz(
    field=st.sampled_from(["prompt", "answer_extract"]),
    parts=st.lists(st.sampled_from([*"{}[]().:!*+?\\|<>q09", "in", "__class__", "{999}", "(?"])),
)
def test_any_template_or_pattern(field, parts, tmp_path):
    loaded(tmp_path, json.dumps({"tasks": [SUITE["tasks"][2] | {field: "".join(parts)}]}).encode())


@fuzz(file=files_of(ROWS))
def test_damaged_rows(file, tmp_path):
    (tmp_path / file[0]).write_bytes(file[1])
    loaded(tmp_path, json.dumps({"tasks": [SUITE["tasks"][0] | {"data": file[0]}]}).encode())


@pytest.mark.parametrize("cell", CELLS, ids=range(len(CELLS)))
def test_a_cell_with_python_that_is_no_list_of_text(cell, tmp_path):
    row = rows.Row({"choices": cell}, tmp_path, 1)
    assert "where a list belongs" in str(survives(row.texts, "choices"))


@fuzz(file=files_of(ITEMS))
def test_damaged_recorded_scores(file, tmp_path):
    (path := tmp_path / file[0]).write_bytes(file[1])
    if isinstance(found := survives(recorded.read_items, path, naming=path), Scores):
        survives(judged, found)


def import_run(folder, results, samples):
    (folder / f"results_{TIME}.json").write_bytes(results)
    (folder / f"samples_quiz_{TIME}.jsonl").write_bytes(samples)
    return survives(imported.read_run, folder, naming=folder)


@fuzz(
    files=st.tuples(damaged_json(RESULTS), st.just(json.dumps(SAMPLES).encode()))
    | st.tuples(st.just(json.dumps(RESULTS).encode()), damaged_json(SAMPLES))
)
def test_damaged_results_of_lm_eval(files, tmp_path):
    if isinstance(found := import_run(tmp_path, *files), imported.ImportedRun):
        for scores in found.scores.values():
            Scores.from_bytes(scores.to_bytes())
            survives(judged, scores)


def test_groups_that_hold_each_other_and_results_that_were_renamed(tmp_path):
    groups = {f"g{n}": [f"g{n + 1}"] * 2 for n in range(99)} | {"g99": ["quiz", "all"]}
    results = RESULTS | {"group_subtasks": groups | {"all": ["g0"]}}
    found = import_run(tmp_path, json.dumps(results).encode(), json.dumps(SAMPLES).encode())
    assert len(found.scores["all"].items) == 2
    renamed = (tmp_path / f"results_{TIME}.json").rename(tmp_path / "mine.json")
    with pytest.raises(InputError, match="name that lm-eval did"):
        imported.read_run(renamed)


@st.composite
def rezipped(draw):
    """With one member damaged, under a checksum that fits."""
    source, archive = zipfile.ZipFile(io.BytesIO(SCORES.to_bytes())), io.BytesIO()
    chosen = draw(st.sampled_from(source.namelist()))
    with zipfile.ZipFile(archive, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name == chosen == "about.npy":
                about = draw(damaged_json(json.loads(np.load(io.BytesIO(data)).tobytes())))
                np.save(file := io.BytesIO(), np.frombuffer(about, np.uint8))
                data = file.getvalue()
            elif name == chosen:
                data = draw(damaged(data))
            target.writestr(name, data)
    return archive.getvalue()


@fuzz(data=damaged(SCORES.to_bytes()) | rezipped())
def test_damaged_stored_scores(data):
    if isinstance(found := survives(Scores.from_bytes, data, naming="damaged"), Scores):
        survives(judged, found)


def bomb(step):
    lines = [f"k{n + 1}: &k{n + 1} {step.replace('*', f'*k{n}')}" for n in range(60)]
    return "\n".join(["k0: &k0 {a: b}", *lines, "tasks: [{kind: *k60}]"])


BOMBS = {
    "aliases": (bomb("[*, *]"), "aliases stand for more than"),
    "merges": (bomb("{<<: [*, *]}"), "aliases stand for more than"),
    "itself": ("tasks: &a [*a]", "alias of itself"),
    "depth": ("tasks:\n" + "- " * 5000, "nested too deeply"),
    "length": ("#" * 1_000_001, "the limit is 1,000,000"),
    "faults": ("tasks: [" + "{}, " * 2000 + "]", "needs kind"),
    "template": (
        json.dumps({"tasks": [SUITE["tasks"][0] | {"prompt": "{q}" * 9999}]}),
        "line 1, takes its task past the limit",
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_suite_that_stands_for_a_huge_one(name, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[0] | {"q": "x" * 10**6}))
    text, cause = BOMBS[name]
    assert cause in str(loaded(tmp_path, text.encode()))


def test_a_pattern_that_would_never_end(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.05)
    found = survives(patterns.extract, "a" * 99 + "!", "(?:a|aa)+$", None, "row 1")
    assert "row 1: the task's regular expressions take over" in str(found)


def test_too_many_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROWS", 2)
    assert len(rows.parse_rows(b"{}" * 2, tmp_path)) == 2
    assert "more rows than the limit" in str(survives(rows.parse_rows, b"{}" * 3, tmp_path))

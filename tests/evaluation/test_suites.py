import json

import pytest

import adapterctl
from adapterctl.evaluation.suites import load_suite
from tests.support.language import choice_task, questions, text_task, write_rows, write_suite

WANTED = [["2+2?", ("four", "five, or so"), 0], ['Say "é"\nnow', ("no", "é", "e"), 1]]
COLUMNS = {"choices": ["a", "b", "c"]}
SAVED = {
    "index.jsonl": (
        '{"q": "2+2?", "choices": ["four", "five, or so"], "answer": 0}\n\n'
        '{"Q": "Say \\"\\u00e9\\"\\nnow", "Choices": ["no", "é", "e"], "answer": "1"}',
        {},
    ),
    "nested.json": (
        json.dumps(
            [{"q": q, "options": {"text": c}, "answer": "AB"[a]} for q, c, a in WANTED], indent=1
        ),
        {"choices": "options.text"},
    ),
    "excel.csv": (
        'sep=;\nQ;A;B;C;Answer ;\n2+2?;four;five, or so;;(a);\n;;;;;\n"Say ""é""\nnow";no;é;e;b;\n',
        COLUMNS,
    ),
    "pandas.csv": (
        ",q,choices,answer\n0,2+2?,\"['four', 'five, or so']\",0.0\n"
        '1,"Say ""é""\nnow","[\'no\', \'é\', \'e\']",1.0\n',
        {},
    ),
    "numpy.csv": (
        "q,choices,answer\n2+2?,\"['four' 'five, or so']\",0\n"
        '"Say ""é""\nnow","[\'no\' \'é\'\n \'e\']",1\n',
        {},
    ),
    "text.tsv": (
        'q\ta\tb\tc\tanswer\n2+2?\tfour\tfive, or so\t\tFour\n"Say ""é""\nnow"\tno\té\te\té\n',
        COLUMNS,
    ),
    "from-one.csv": (
        'q, a, b, c, answer\n2+2?, four, "five, or so", , 1\n"Say ""é""\nnow", no, é, e, 2\n',
        COLUMNS | {"answer_as": "number"},
    ),
}


def load(folder, *tasks, **options):
    return load_suite(write_suite(folder, *tasks, **options))


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_rows_as_people_save_them_are_the_same_items(name, encoding, end, tmp_path):
    text, settings = SAVED[name]
    (tmp_path / name).write_text(text, encoding, newline=end)
    found = load(tmp_path, choice_task(data=name, prompt="{q}", **settings))
    assert [item.content for item in found.tasks[0].items] == WANTED
    rows = [{"q": q, "choices": choices, "answer": answer} for q, choices, answer in WANTED]
    assert found.digest == load(tmp_path, choice_task(prompt="{q}"), rows=rows).digest


@pytest.mark.parametrize(
    ("choices", "answers", "cause"),
    [
        (["1", "2", "3"], [1, 2], "line 1, has the answer '1', which could be .* index or text"),
        (["b", "a"], ["a", "b"], "line 1, .* could be a choice's letter or text"),
        (["x", "y", "z"], [1, 2] * 10, "could be a choice's index or number"),
        (["x", "y"], [1, 1, 2], "line 3, has the answer '2', which is not the index"),
        (["x", "y"], [0, -1], "line 2, has the answer '-1'"),
        (["x", "y"], ["x", "y", "1"], "line 3, .* not the text"),
        (["x", "y"], [0, None], "line 2, has null in 'answer'"),
        (["x", float("nan")], [0], "line 1, has NaN in 'choices'"),
        ("['x', 'y', 'z]", [0], "line 1, .* where a list belongs"),
        (["x", ""], [0], "line 1, has an empty choice"),
        (["x"], [0], "line 1, has fewer than two"),
        ("x|y", [0], "line 1, .* where a list belongs"),
    ],
)
def test_an_answer_that_is_wrong_or_ambiguous_is_named(choices, answers, cause, tmp_path):
    rows = [{"question": "q", "choices": choices, "answer": answer} for answer in answers]
    with pytest.raises(adapterctl.InputError, match=cause):
        load(tmp_path, choice_task(), rows=rows)


def test_the_suites_digest_covers_its_rules_and_a_tasks_covers_only_its_scores(tmp_path):
    def digests(*tasks, **options):
        suite = load(tmp_path, *tasks, **options)
        return suite.digest, {task.digest for task in suite.tasks}

    suite, tasks = digests(choice_task(), text_task())
    assert digests(text_task(name="other"), choice_task(), description="new") == (suite, tasks)
    for rule in ({"max_drop": 0.2}, {"metric": "acc"}, {"max_drop": None, "min_gain": 0.1}):
        found = digests(choice_task(**rule), text_task())
        assert (found[0] != suite, found[1]) == (True, tasks)
    for found in (
        digests(choice_task(prompt="{question}"), text_task()),
        digests(choice_task(limit=3), text_task()),
        digests(choice_task(), text_task(), chat=True),
        digests(choice_task(), text_task(), rows=[r | {"answer": 0} for r in questions()]),
    ):
        assert (found[0] != suite, len(found[1] & tasks)) == (True, 1)


def test_its_files_stand_alone(tmp_path):
    far = write_rows(tmp_path / "far" / "away.jsonl", questions(seed=1))
    write_rows(tmp_path / "harness" / "data" / "rows.jsonl", questions())
    tasks = [
        choice_task(data=str(far), prompt="é\x85 {question}: {{no}}\n"),
        choice_task(name="plain", data="../far/away.jsonl", chat=False),
        text_task(),
        {"name": "own", "kind": "lm-eval", "include": "../harness", "max_drop": 0.1},
        {"name": "speech", "kind": "recorded", "metric": "WER", "min_gain": 0},
    ]
    suite = load(tmp_path / "suite", *tasks, chat=True)
    for name, data in suite.files.items():
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(data)
    far.unlink()
    (tmp_path / "harness").rename(tmp_path / "gone")
    assert load_suite(tmp_path / "copy" / "suite.yaml").digest == suite.digest
    assert str(tmp_path) not in suite.files["suite.yaml"].decode()


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("kind: text\ntext: '{text}'\nmax_dorp: 1", "Line 6: max_dorp is not a setting"),
        ("kind: text\ntext: {text}", "Line 5: text must be text. Put it in quotation marks"),
        ("kind: text\ntext: '{text!r}'", "Line 5: text has braces that do not just name"),
        ("kind: text\ntext: '{text'", "unmatched brace"),
        ("kind: text\ntext: '{text.__class__}'", "line 1, has no field 'text.__class__'"),
        ("kind: text\nprompt: x", "Line 2: the task needs either text, or both"),
        ("kind: choice", "Line 2: the task needs prompt"),
        ("kind: choice\nprompt: x\nmax_drop: 1", "2 points are 0.02"),
        ("kind: choice\nprompt: x\nmax_drop:", "line 6, .* max_drop has no value"),
        ("kind: choice\nprompt: x\nmax_drop: -0.1", "Line 6: max_drop"),
        ("kind: choice\nprompt: x\nmax_drop: yes", "Line 6: max_drop"),
        ("kind: choice\nprompt: x\nprompt: y", "line 6, .* prompt is set twice"),
        ("kind: generate\nprompt: x\nextract: '('", "extract is not a regular expression"),
        ("kind: generate\nprompt: x\nanswer_extract: z", "line 1, has no answer"),
        ("kind: generate\nprompt: x\nextract: '(a{9999}){9999}'", "too many repeats"),
        ("kind: text\ntext: '{text:>999999999}'", "braces that do not just name"),
        ("kind: text\ntext: '{text[0]}'", "has no field 'text.0.'"),
        ("kind: text\ntext: x\nlimit: yes", "Line 6: limit"),
        ("kind: text\ntext: x\nmax_drop: 1:30", "Line 6: max_drop"),
        ("kind: text\ntext: !!bool x", "line 5, is not valid YAML"),
        ('kind: text\ntext: "\\ud800"', "line 5, .* is not text"),
        ("kind: quiz", "Line 2: .*'choice', 'text'"),
        ("kind: [", "is not valid YAML"),
    ],
)
def test_a_mistake_in_a_suite_is_named(lines, cause, tmp_path):
    path = write_suite(tmp_path)
    path.write_text("tasks:\n- name: a\n  data: rows.jsonl\n  " + lines.replace("\n", "\n  "))
    with pytest.raises(adapterctl.InputError, match=cause):
        load_suite(path)


def test_yaml_guesses_no_types_and_its_aliases_work(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"yes": "y", "no": "n", "answer": 0}] * 12)
    (tmp_path / "suite.yaml").write_text(
        "tasks:\n- &first {name: 2024, kind: choice, data: rows.jsonl, prompt: x,\n"
        "    choices: [yes, no], limit: 010, max_drop: 1e-2, chat: no}\n"
        "- {<<: *first, name: other, limit: null, max_drop: .5}\n"
    )
    found = [(t.name, len(t.items), t.settings.max_drop) for t in load_suite(tmp_path).tasks]
    assert found == [("2024", 10, 0.01), ("other", 12, 0.5)]


def test_a_suite_is_named_from_what_was_typed(tmp_path, monkeypatch):
    write_suite(tmp_path / "evals", text_task())
    monkeypatch.chdir(tmp_path / "evals")
    assert [load_suite(typed).name for typed in ("../evals", "suite.yaml")] == [
        "evals",
        "suite.yaml",
    ]


def test_an_unknown_metric_needs_its_direction(tmp_path):
    with pytest.raises(adapterctl.InputError, match="needs higher_is_better"):
        load(tmp_path, {"name": "a", "kind": "recorded", "metric": "latency"})


def test_a_missing_suite_lists_the_built_in_ones():
    with pytest.raises(adapterctl.InputError, match=r"built-in ones: .*standard"):
        load_suite("standrad")


def test_repeats_side_by_side_do_not_count_as_nested(tmp_path):
    phone = r"\d{3}-\d{3}-\d{4}|\(\d{3}\) \d{3}-\d{4}|\d{10}|\d{4}-\d{2}-\d{2}"
    task = {"name": "calls", "kind": "generate", "data": "rows.jsonl", "prompt": "Number:"}
    rows = [{"answer": "Call (555) 010-0199 today."}]
    path = write_suite(tmp_path, task | {"answer_extract": phone}, rows=rows)
    assert load_suite(path).tasks[0].items[0].endings == ("(555) 010-0199",)

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

import adapterctl
from adapterctl.data.examples import read_examples
from adapterctl.data.rows import read_rows
from adapterctl.data.templates import Template


def test_each_kind_of_row_as_windows_saves_it(tmp_path):
    question = '{"role": "user", "content": "a"}'
    rows = [
        '{"Prompt": "a", "completion": "b\u2028c"}',
        "",
        f'{{"messages": [{question}, {{"role": "assistant", "content": "b"}}]}}',
        '{"text": "é"}',
    ]
    (path := tmp_path / "rows.jsonl").write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    found = [example.texts for example in read_examples(path)]
    assert found == [["a", "b\u2028c"], ["a", "b"], ["", "é"]]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"text": "a"}\n{"question": 1}', "line 2"),
        (b"{", "line 1"),
        (b"\n", "no rows"),
        (b"\xe9", "UTF-8"),
    ],
)
def test_a_bad_row_is_named(data, cause, tmp_path):
    (path := tmp_path / "rows.jsonl").write_bytes(data)
    with pytest.raises(adapterctl.InputError, match=cause):
        read_examples(path)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", 'text,n\n"two\nlines",1\none, two,3\n', "line 4, has 3 cells"),
        ("a.csv", "text,n\nshort\n", "line 2, has 1 cell"),
        ("a.csv", "My title\ntext,n\na,1\n", "line 2, .* header on line 1"),
        ("a.csv", 'text,n\n"never closed,1\nb,2\n', "line 2, has a stray quotation mark"),
        ("a.tsv", 'text\tn\n"Hi," she said\t1\n', "line 2, has a stray quotation mark"),
        ("a.csv", "text,n\na,1\ntext,n\n", "line 3, repeats the header"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "Text,TEXT\na,b\n", "line 2, has both 'Text' and 'TEXT'"),
        ("a.csv", "text\n", "no rows"),
        ("a.json", '[\n{"text": "a"},\n3]', "line 3, must hold an object"),
        ("a.json", '[{"text": "a"},\n', "line 2, ends inside the array"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "goes on after the array"),
        ("a.jsonl", '\n{"text": "a", "text": "b"}', "line 2, .* gives 'text' twice"),
    ],
)
def test_no_row_is_dropped_or_cut_short_in_silence(name, text, cause, tmp_path):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(adapterctl.InputError, match=cause):
        read_examples(path)


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")), min_size=1),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path, texts, delimiter):
    with (path := tmp_path / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("n", "text"), *enumerate(texts)])
    assert [row.text("Text") for row in read_rows(path)] == texts


def test_a_rows_text_is_never_taken_for_a_template():
    pieces = Template.parse("{{{a}}} {b}").pieces({"a": "{b} {0.__class__} {{", "b": "2"})
    assert "".join(pieces) == "{{b} {0.__class__} {{} 2"


def test_empty_cells_do_not_make_an_empty_example(tmp_path):
    (path := tmp_path / "rows.csv").write_text("prompt,completion,text\n,,hello there\n")
    assert [example.texts for example in read_examples(path)] == [["", "hello there"]]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("prompt,completion\nhi, there\n", " there"),
        ("prompt, completion\nhi, there\n", "there"),
        ('prompt, completion\nhi, " there"\n', " there"),
        ("prompt, completion\nhi,there\n", "there"),
        ("n,   completion\n 1,   there\n", None),
        ("completion, n\nthere,    1.5\n", "there"),
        ('"city, state",completion\nhi, there\n', " there"),
        ("prompt, completion\nhi,  there\n", None),
        ("completion, prompt\n there, hi\n", None),
        ("n, prompt, completion\n1,hi, there\n", None),
    ],
)
def test_a_leading_space_is_kept_or_asked_about(text, wanted, tmp_path):
    (path := tmp_path / "rows.csv").write_text(text)
    if wanted is None:
        with pytest.raises(adapterctl.InputError, match="line 2, has a space before 'there'"):
            read_rows(path)
    else:
        assert read_rows(path)[0].text("completion") == wanted

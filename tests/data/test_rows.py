import pytest

import adapterctl
from adapterctl.data.rows import Example, read_examples


def test_each_kind_of_row_as_windows_saves_it(tmp_path):
    question = '{"role": "user", "content": "a"}'
    rows = [
        '{"Prompt": "a", "completion": "b\u2028c"}',
        "",
        f'{{"messages": [{question}, {{"role": "assistant", "content": "b"}}]}}',
        '{"text": "é"}',
    ]
    (path := tmp_path / "rows.jsonl").write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    assert read_examples(path) == [
        Example("a", "b\u2028c"),
        Example([{"role": "user", "content": "a"}], "b"),
        Example("", "é"),
    ]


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

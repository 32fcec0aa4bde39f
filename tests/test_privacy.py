import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapterctl import privacy


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("output_dir: /home/a/out", "output_dir: local"),
        (r"In C:\Users\a\run or ~/run, not ../run.", "In local or local, not ../run."),
        ("data:/cluster/alice/rows.jsonl file:///pool/a", "data:local file://local"),
        ('from "/home/a/My Runs/x" on', 'from "local" on'),
        ("path: /home/a/My Runs/x # ours", "path: local # ours"),
        ("# pool/alice/out\noutput_dir: /pool/alice/out", "# local\noutput_dir: local"),
        ("Run /usr/bin/env on /path/to/x, kept in ~/.cache/hf. Q:\\\\", None),
        ("- base_model:adapter:/mnt/models/x", "- base_model:adapter:local"),
        ("[x](https://huggingface.co//content/drive/x)", "[x](https://huggingface.co/local)"),
        ("Tuned from ./bases/x on it", "Tuned from local on it"),
        ("s3://key:secret@bucket/x `sqlite:////srv/a.db`", "hidden `hidden`"),
        ("POST /v1/completions, and/or </s> 1/2", None),
        ("[licence](./LICENSE) https://example.org/home/data/x", None),
    ],
)
def test_prose_loses_paths_and_secrets_and_nothing_else(text, wanted):
    assert privacy.prose(text, ["./bases/x"]) == (wanted or text)


def test_settings_with_nothing_to_hide_keep_their_bytes():
    data = b'{"name_or_path":"org/base", "eos_token":"</s>", "x":{"content":"/think"}, "y":NaN}'
    assert privacy.settings_file("tokenizer_config.json", data) is data


values = st.recursive(
    st.sampled_from(["/home/a/b", "org/base", "C:\\a", "local", "", 1, None]),
    lambda inner: st.dictionaries(st.sampled_from(["name_or_path", "vocab_file", "x"]), inner),
)


@given(st.dictionaries(st.sampled_from(["_name_or_path", "cache_dir", "x"]), values))
def test_cleaning_twice_changes_nothing_more(settings):
    once = privacy.settings_file("config.json", json.dumps(settings).encode())
    assert privacy.settings_file("config.json", once) == once

import pytest
import yaml

from adapterctl import InputError
from adapterctl.registry.values import Result
from adapterctl.sharing import cards

FACTS = cards.Facts("peft", "org/base", "adapter", {"Rank": 8}, [Result("arc", {"acc": 0.5})])
THEIRS = """\
language:
- no  # Norwegian
version: 1.10
when: !!timestamp soon
model-index:
- name: first
  results:
  - dataset: {name: glue, config: mrpc, split: test}
    metrics: [{type: f1, value: "0.9"}, {type: done, value: true}, {type: bleu, value: high}]
  - dataset: {name: glue, config: rte}
    metrics: [{type: f1, value: 0.7}]
- name: second
"""


def test_a_push_changes_only_its_own_keys():
    written = cards.write(cards.parse(f"---\n{THEIRS}---\nWords.\n"), "org/tuned", FACTS).decode()
    assert written.startswith("---\n" + THEIRS.partition("model-index")[0])
    found = yaml.load(written.split("---\n")[1], yaml.BaseLoader)
    first, second = found["model-index"]
    assert [r["dataset"]["name"] for r in first["results"]] == ["glue", "glue", "arc"]
    assert (found["base_model"], second) == ("org/base", {"name": "second"})
    assert cards.write(cards.parse(written), "org/tuned", FACTS).decode() == written


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_card_in_another_encoding_is_refused_and_not_garbled(encoding, tmp_path):
    (path := tmp_path / "README.md").write_text("Café, from /home/me/run.", encoding)
    with pytest.raises(InputError, match="UTF-8"):
        cards.text_of(path)


def test_results_are_told_apart_by_subset_and_split():
    found = cards.results_in(cards.parse(f"---\n{THEIRS}---\n"))
    assert {r.task: r.metrics for r in found} == {
        "glue mrpc test": {"f1": 0.9},
        "glue rte": {"f1": 0.7},
    }


@pytest.mark.parametrize("front", ["a: [", "- a", "{a: 1}", "a: &x [1]\nb: *x", "? [a]\n: 1\nc: 2"])
def test_odd_metadata_loses_no_words(front):
    written = cards.write(cards.parse(f"---\n{front}\n---\nWords.\n"), "org/tuned", FACTS).decode()
    assert front in written
    assert "Words." in written
    assert cards.parse(written).value("base_model") == "org/base"

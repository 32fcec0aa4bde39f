"""From a user's file to the tokens that the loss is on."""

import csv
import json

import pytest
import tokenizers
import transformers

from adapterctl import InputError
from adapterctl.data import examples
from adapterctl.runtime.language import LanguageModel
from adapterctl.runtime.networks import Network
from adapterctl.training.tokens import Encoder
from tests.support.language import save_tokenizer, write_rows

TURNS = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ CONTENT }}</s>\n{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
PLAIN = TURNS.replace("CONTENT", "m.content")
FORGETFUL = TURNS.replace("CONTENT", "m.content if loop.last else m.content.split('.')[-1]")


def talk(*said):
    roles = ["user", "assistant"] * len(said)
    return [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)]


@pytest.fixture
def encode(base, tmp_path):
    network = Network(base.load())

    def run(*rows, template=PLAIN, tokenizer=None, limit=None, skip_long=False, chat=False):
        """Each sample as text, with its scored tokens in brackets; and the notes."""
        tokenizer = tokenizer or save_tokenizer(tmp_path, chat=template)
        found = examples.read_examples(write_rows(tmp_path / "rows.jsonl", rows), chat)
        encoder = Encoder(LanguageModel("base", network, tokenizer), limit)
        encoded, notes = encoder.encode(found, skip_long)
        return [shown(tokenizer, sample) for row in encoded for sample in row] + notes

    return run


def shown(tokenizer, sample):
    pieces = zip(tokenizer.convert_ids_to_tokens(sample.tokens), sample.scored, strict=True)
    return "".join(f"[{piece}]" if scored else piece for piece, scored in pieces).replace("][", "")


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"text": "a cat"}, "<s>[a cat</s>]"),
        ({"text": "<s>a cat</s>\n"}, "<s>[a cat</s>]"),
        ({"prompt": "q:", "completion": " a"}, "<s>q:[ a</s>]"),
        ({"Prompt": "q:", "Completion": 12, "text": None}, "<s>q:[12</s>]"),
        ({"prompt": "q:", "completion": "x</s>"}, "<s>q:[x</s>]"),  # ":x" is one token.
        ({"prompt": "on ", "completion": "the"}, "<s>on [the</s>]"),  # So is " the".
        ({"messages": talk("q", "x")}, "<s>u:q</s>\n\n<s>a:[x</s>]"),
        (
            {"messages": talk("q", "b", "r", "c")},
            "<s>u:q</s>\n\n<s>a:[b</s>]\n\n<s>u:r</s>\n\n<s>a:[c</s>]",
        ),
        (
            {"messages": [*talk("q"), talk("", "b")[1] | {"weight": 0}, *talk("r", "c")]},
            "<s>u:q</s>\n\n<s>a:b</s>\n\n<s>u:r</s>\n\n<s>a:[c</s>]",
        ),
        (
            {"prompt": talk("q", "b", "r"), "completion": talk("", "c")[1:]},
            "<s>u:q</s>\n\n<s>a:b</s>\n\n<s>u:r</s>\n\n<s>a:[c</s>]",
        ),
    ],
)
def test_the_loss_is_on_each_answer_and_one_end_token(row, wanted, encode):
    assert encode(row) == [wanted]


def test_each_answer_follows_what_a_server_would_show_when_a_template_rewrites_history(encode):
    assert encode({"messages": talk("q", "hm.b", "r", "c")}, template=FORGETFUL) == [
        "<s>u:q</s>\n\n<s>a:[hm.b</s>]",
        "<s>u:q</s>\n\n<s>a:b</s>\n\n<s>u:r</s>\n\n<s>a:[c</s>]",
    ]
    opening = PLAIN.replace("<s>a:{%", "<s>a:hm.{%")
    assert encode({"prompt": "q", "completion": "b"}, template=opening, chat=True) == [
        "<s>u:q</s>\n\n<s>a:hm.[b</s>]"
    ]


def test_a_short_answer_is_not_mistaken_for_part_of_the_end_token(encode):
    opening = PLAIN.replace("<s>a:{%", "<s>a:hm.{%")
    assert encode({"messages": talk("q", "s")}, template=opening)[0].endswith("hm.[s</s>]")


def test_a_turn_that_the_template_would_drop_is_refused(encode):
    row = {"messages": [{"role": "human", "content": "q"}, talk("", "b")[1]]}
    assert encode(row) == ["<s>h:q</s>\n\n<s>a:[b</s>]"]
    choosy = PLAIN.replace("in messages", "in messages if m.role in ['user', 'assistant']")
    with pytest.raises(InputError, match="line 1: the chat template leaves out 'human'"):
        encode(row, template=choosy)


@pytest.mark.parametrize("arguments", [{"n": 1}, '{"n": 1}'])
def test_a_tool_calls_arguments_are_not_quoted_twice(arguments, encode):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}
    calls = "m.tool_calls[0].function.arguments | tojson if m.tool_calls else m.content"
    found = encode({"messages": [*talk("q"), call]}, template=TURNS.replace("CONTENT", calls))
    assert found == encode({"messages": talk("q", '{"n": 1}')})


def test_a_tokenizer_that_starts_each_text_with_a_space_adds_none_to_an_answer(encode):
    pieces = ["?", "<s>", "</s>", "▁", "\n", "a", "b", "▁b", "ab"]
    merges = [("▁", "b"), ("a", "b")]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )
    assert encode({"prompt": "a", "completion": "b"}, tokenizer=tokenizer) == ["▁a[b</s>]"]


def test_no_row_is_cut_or_dropped_in_silence(encode):
    short, long = ({"prompt": "q", "completion": "b" * n} for n in (3, 4))
    with pytest.raises(InputError, match="line 2, reaches 7 tokens"):
        encode(short, long, limit=6)
    with pytest.raises(InputError, match="the limit is 64"):
        encode(long | {"prompt": "q" * 70}, limit=1000, skip_long=True)
    kept, note = encode(short, long, limit=6, skip_long=True)
    assert (kept, note[:19]) == ("<s>q[bbb</s>]", "Left out 1 long row")
    assert encode({"text": "1234567"}, limit=4)[:-1] == ["<s>[123]", "3[456]", "6[7</s>]"]


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"instruction": "q", "output": "a"}, "It has 'instruction', 'output'"),
        ({"prompt": "q", "completion": ""}, "It has 'prompt'"),
        ({"text": " "}, "needs messages"),
        ({"messages": talk("q", "a", "r")}, "end with the assistant's"),
        ({"messages": "hello"}, "JSON list of objects"),
        ({"messages": [{"from": "human", "value": "q"}]}, "no field 'content'"),
        ({"messages": talk("q", None)}, "where text belongs"),
    ],
)
def test_a_bad_row_is_named(row, fault, encode):
    with pytest.raises(InputError, match=rf"(?s)line 2.*{fault}"):
        encode({"text": "a"}, row)


def test_a_conversation_needs_a_template(encode):
    with pytest.raises(InputError, match="no chat template"):
        encode({"messages": talk("q", "a")}, template=None)


@pytest.mark.parametrize("cell", [json.dumps, str])  # pandas writes the second.
def test_a_spreadsheet_gives_the_same_digest(cell, tmp_path):
    rows = [{"prompt": "q, r", "completion": " 1"}, {"messages": talk("q", "é")}, {"text": "a\nb"}]
    with (table := tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, ["text", "messages", "prompt", "completion"], delimiter=";")
        writer.writeheader()
        writer.writerows([rows[0], {"messages": cell(rows[1]["messages"])}, rows[2]])
    paths = (table, write_rows(tmp_path / "rows.jsonl", rows))
    assert len({examples.digest(examples.read_examples(path, False)) for path in paths}) == 1

"""Addresses and Hub ids go to their parsers alone: nothing here is looked up or dialled."""

from dataclasses import asdict

import pytest
import yaml
from hypothesis import strategies as st

import adapterctl
from adapterctl import InputError, UsageError, hub, privacy
from adapterctl.registry import bases, references, results, stores, tokenizers, versions
from adapterctl.registry.database import Database
from adapterctl.registry.values import Result
from adapterctl.sharing import cards, manifests
from tests.support.files import Matrices
from tests.support.fuzzing import ODD_VALUES, capped, damaged, damaged_json, fuzz, mutated, survives

FACTS = cards.Facts("peft", "org/base", "adapter", {"Rank": 8}, [Result("arc", {"acc": 0.5})])
STATED = {"dataset": {"name": "glue", "split": "test"}, "metrics": [{"type": "f1", "value": 0.9}]}
METADATA = {"license": "mit", "tags": ["a"], "model-index": [{"name": "a", "results": [STATED]}]}
MANIFEST = {
    "format": 1,
    "digest": "d" * 64,
    "version": "support:1",
    "base": {
        "fingerprint": "f" * 64,
        "repository": "org/base",
        "revision": "c" * 40,
        "config": {"rope_scaling": {"type": "yarn"}, "text_config": {"hidden_act": "silu"}},
        "hashes": {"model.safetensors": "sha256:0"},
        "tensors": {"w": "0"},
        "tokenizer": {"vocabulary": "0"},
    },
    "parents": [{"digest": "e" * 64, "reference": "other:1"}],
    "results": [asdict(Result("arc", {"acc": 0.5}, 400))],
}
TOKENIZER = {
    "model": {"vocab": {"a": 0}},
    "post_processor": {"processors": [{"single": [{"SpecialToken": {"id": "<s>"}}]}]},
}
SETTINGS = {
    "eos_token": {"content": "</s>"},
    "chat_template": [{"name": "default", "template": ""}],
}


def typed(*examples):
    """As a shell hands over bytes that are not text."""
    near = st.sampled_from(examples).flatmap(lambda text: damaged(text.encode()))
    odd = st.sampled_from([value for value in ODD_VALUES if isinstance(value, str)])
    return near.map(lambda data: data.decode(errors="surrogateescape")) | odd


def card_of(metadata):
    return f"---\n{yaml.safe_dump(metadata)}---\nWords.\n".encode()


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    Matrices(folder / "base", shapes=((8, 64),)).adapter(folder / "adapter")
    (found := adapterctl.Registry(folder / "registry.db")).add(folder / "adapter", "support")
    return found


def store(registry, stated, pin=None):
    with registry, Database().writing() as connection:
        row = versions.resolve(connection, references.parse("support"))
        for result in stated:
            results.put_imported(connection, row, result)
        if pin:
            bases.save(connection, pin)


@fuzz(text=typed("support:3", "support@prod", "hf://org/name@refs/pr/1"))
def test_a_reference_is_read_as_it_was_written_or_refused(text):
    found = survives(references.parse, text)
    assert isinstance(found, UsageError) or references.parse(str(found)) == found
    assert str(survives(hub.parse, text)) in ("None", text.removeprefix("hf://"))


@fuzz(15, text=typed("support", "team", "arc/acc>=0.5", "org/base@0123"))
def test_names_tags_and_filters(text, registry):
    for field in ("name", "base", "alias", "metrics", "sort"):
        survives(registry.list, **{field: text})
    survives(registry.list, tags={text: text})
    survives(registry.complete, text)
    found = survives(registry.tag, "support", {"key": text})
    assert isinstance(found, UsageError) or found.tags == {"key": text}


@fuzz(start=typed("postgresql://me", "sqlite:///a"), end=typed("db:5432/x?sslmode=require"))
def test_a_databases_address(start, end):
    survives(lambda: str(Database(f"{start}:secret@{end}")))
    assert "hunter2" not in str(survives(Database, f"postgresql://me:hunter2@{end}"))


@fuzz(text=typed("s3://bucket/prefix?endpoint_url=https://s3.example.com", "file:///mnt/a"))
def test_a_stores_address(text):
    found = survives(stores.normalise, text)
    assert isinstance(found, UsageError) or "://" not in found or "@" not in found


@pytest.mark.parametrize(
    ("parser", "address"),
    [
        (Database, "postgresql:/db/adapters"),
        (Database, "postgresql://team/me:hunter2@db/adapters"),
        (Database, "registry\0.db"),
        (stores.normalise, "s3:/bucket"),
        (stores.normalise, " s3://bucket"),
        (stores.normalise, "s3://"),
        (stores.normalise, "s3://bucket?hunter2"),
        (stores.normalise, "s3://bucket?endpoint_url=https://me:hunter2%40s3.example.com"),
        (stores.normalise, "s3://bucket?endpoint_url=https://s3.example.com?key=hunter2"),
    ],
)
def test_a_mistyped_address_is_neither_taken_for_a_folder_nor_repeated(parser, address):
    with pytest.raises(UsageError) as refusal:
        parser(address)
    assert "hunter2" not in str(refusal.value)


@fuzz(data=damaged_json(MANIFEST))
def test_a_manifest(data, registry, tmp_path):
    (tmp_path / "adapterctl.json").write_bytes(data)
    found = survives(manifests.read, tmp_path, naming="adapterctl.json")
    if isinstance(found, manifests.Manifest):
        with capped():
            store(registry, found.results, found.pin())


@fuzz(data=mutated(METADATA).map(card_of) | damaged(card_of(METADATA)))
def test_a_card_keeps_its_prose_and_its_results_can_be_stored(data, registry, tmp_path):
    (path := tmp_path / "README.md").write_bytes(data)
    if isinstance(text := survives(cards.text_of, path, naming="README.md"), InputError):
        return
    with capped():
        card = cards.parse(privacy.prose(text))
        store(registry, cards.results_in(card))
        assert card.prose.strip() in cards.write(card, "org/tuned", FACTS).decode()


@pytest.mark.parametrize(
    "text",
    [
        f"---\nmodel-index: [{'1:' * 50_000}1]\n---\n",
        f"---\nmodel-index: [{{results: [{{dataset: {{name: 0x{'f' * 5000}}}}}]}}]\n---\n",
        f"---\ntags: {'[' * 200}{']' * 200}\n---\n",
        "---\nmodel-index: [&a {name: x}, *a]\n---\n",
        "<!-- adapterctl: rewritten by each push -->\n" * 20_000,
    ],
    ids=["sexagesimal", "long", "deep", "aliases", "unclosed"],
)
def test_what_is_too_much_to_read_in_a_card_is_left_as_it_is(text):
    with capped():
        card = cards.parse(text)
        assert cards.results_in(card) == []
        assert text.strip("-\n") in cards.write(card, "org/tuned", FACTS).decode()


def test_a_card_has_a_limit_and_below_it_any_number_of_paths_are_hidden(tmp_path):
    (path := tmp_path / "README.md").write_text("x" * 2_000_001)
    with pytest.raises(InputError, match=r"README\.md is 2\.0 MB; a card's limit"):
        cards.text_of(path)
    text = "".join(f"Saved to /data/run-{number}/out then.\n" for number in range(10_000))
    assert survives(privacy.prose, text) == "Saved to local then.\n" * 10_000


@fuzz(fast=damaged_json(TOKENIZER), settings=damaged_json(SETTINGS))
def test_any_tokenizer_has_digests(fast, settings, tmp_path):
    files = {"tokenizer.json": fast, "tokenizer_config.json": settings}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with capped():
        found = tokenizers.digests(files, tmp_path.joinpath)
    assert "vocabulary" in found

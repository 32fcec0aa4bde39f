import functools
import random
from types import SimpleNamespace

import pytest

import adapterctl
from adapterctl.runtime import hosting
from tests.support.language import phrase, save_tokenizer, write_rows
from tests.support.zoo import Tiny


@pytest.fixture(autouse=True)
def _own_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "home"))


@pytest.fixture(autouse=True)
def _no_collecting(monkeypatch):
    """Between models it frees memory. For tiny ones, that takes longer than running them."""
    monkeypatch.setattr(hosting, "gc", SimpleNamespace(collect=lambda: 0))


@pytest.fixture(scope="session")
def talking(tmp_path_factory):
    """Each family's tiny base with a tokenizer. Do not write to it."""

    @functools.cache
    def make(family, **settings):
        model = Tiny(family, tmp_path_factory.mktemp(family), **settings)
        model.tokenizer = save_tokenizer(model.folder)
        return model

    return make


@pytest.fixture(scope="session")
def base(talking):
    return talking("llama")


@pytest.fixture(scope="session")
def pairs():
    generator = random.Random(0)
    return [
        {"prompt": f"ask {phrase(generator, 4)}.", "completion": " " + "z" * (1 + n % 5)}
        for n in range(12)
    ]


@pytest.fixture
def data(pairs, tmp_path):
    return write_rows(tmp_path / "data.jsonl", pairs)


@pytest.fixture
def train(base, data, tmp_path):
    def run(name="out", base=base.folder, data=data, **options):
        defaults = {"steps": 4, "batch_size": 4, "learning_rate": 1e-2, "device": "cpu"}
        return adapterctl.train(base, data, tmp_path / name, **defaults | options)

    return run

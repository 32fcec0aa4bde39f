import pytest

from tests.support.graphs import BUILT
from tests.support.language import save_tokenizer
from tests.support.zoo import Tiny


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A tied Llama that onnxruntime-genai's builder takes. Do not write to it."""
    base = Tiny("llama", tmp_path_factory.mktemp("built"), **BUILT)
    save_tokenizer(base.folder)
    return base


@pytest.fixture(scope="session")
def trained(built, tmp_path_factory):
    return built.train(tmp_path_factory.mktemp("trained") / "support")

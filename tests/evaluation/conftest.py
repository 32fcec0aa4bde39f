import pytest

from tests.support.language import talker


@pytest.fixture(autouse=True)
def _own_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny language model with a tokenizer. Do not write to it."""
    return talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def gentle(base, tmp_path_factory):
    return base.train(tmp_path_factory.mktemp("gentle"), size=0.01).folder


@pytest.fixture(scope="session")
def harsh(base, tmp_path_factory):
    """It makes the model sure of itself, and so worse at everything."""
    folder = tmp_path_factory.mktemp("harsh")
    return base.train(
        folder, size=4, target_modules=["v_proj"], modules_to_save=["model.norm"]
    ).folder


@pytest.fixture
def loads(monkeypatch):
    """The folders of the models that get loaded."""
    from adapterctl.runtime import loading

    seen, load = [], loading.load
    monkeypatch.setattr(
        loading, "load", lambda c, *a, **k: seen.append(c.folder) or load(c, *a, **k)
    )
    return seen

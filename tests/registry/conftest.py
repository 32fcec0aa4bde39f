"""Every test that takes `registry` or `backend` runs on both kinds of back end."""

import functools

import pytest

import adapterctl
from tests.support import backends
from tests.support.files import Matrices


@pytest.fixture(params=["sqlite", "postgresql"])
def backend(request, tmp_path, monkeypatch):
    with backends.backend(request.param, tmp_path, monkeypatch) as found:
        yield found


@pytest.fixture
def registry(backend):
    if backend.is_shared:
        adapterctl.Registry().init(backend.store)
    return adapterctl.Registry()


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The default registry, for behaviour that does not depend on the back end."""
    monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "home"))
    return adapterctl.Registry()


@pytest.fixture
def matrices(tmp_path):
    return Matrices(tmp_path / "base", shapes=((24, 64), (32, 64)))


@pytest.fixture
def trained(matrices, tmp_path):
    """A different adapter's folder for each seed."""

    @functools.cache
    def make(seed, rank=8):
        matrices.adapter(folder := tmp_path / f"run-{seed}-{rank}", 0.05, rank, seed)
        return folder

    return make

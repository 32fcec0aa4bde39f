import pytest

import adapterctl
from tests.support.files import Matrices


@pytest.fixture
def matrices(tmp_path):
    return Matrices(tmp_path / "base", shapes=((40, 64), (72, 24)))


@pytest.fixture
def pair(matrices, tmp_path):
    """Two adapters' folders, each with its updates in float64."""
    folders = [tmp_path / "a", tmp_path / "b"]
    return {
        f: matrices.adapter(f, 0.05, rank, rank) for f, rank in zip(folders, (8, 3), strict=True)
    }


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "home"))
    return adapterctl.Registry()

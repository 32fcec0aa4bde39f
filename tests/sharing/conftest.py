"""These tests run the real huggingface_hub client, against the loopback Hub and no other."""

import json

import pytest

from tests.support import forking
from tests.support.files import edit_json


@pytest.fixture
def trained(llama, tmp_path):
    found = llama.train(tmp_path / "adapter")
    edit_json(found.folder / "adapter_config.json", base_model_name_or_path="org/base")
    return found


@pytest.fixture(scope="session")
def run_cli():
    with forking.commands() as run:
        yield run


@pytest.fixture
def cli(hub, run_cli):
    """Run a command, and return its JSON. With ``fails``, expect that code and return its error."""

    def run(*arguments, env=(), fails=0):
        done = run_cli(*arguments, "--json", env=hub.env | dict(env))
        assert (done.returncode, "Traceback" in done.stderr) == (fails, False), done.stderr
        return done.stderr if fails else json.loads(done.stdout)

    return run


@pytest.fixture
def elsewhere(hub, tmp_path):
    return hub.machine(tmp_path / "elsewhere")

import dataclasses
import json
import subprocess
import sys

import pytest

import adapterctl
from tests.support.files import run_cli


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "home"))


def test_a_versions_life_on_the_command_line(adapter, matrices, tmp_path, out):
    matrices.adapter(second := tmp_path / "second", seed=2)
    for code, arguments, wanted in [
        (0, ("list",), "No versions."),
        (0, ("add", adapter, "support", "--tag", "a=b=c", "-m", "First.\nrm"), "Added support:1."),
        (0, ("add", adapter, "support"), "It is support:1 already."),
        (0, ("add", second, "support", "--parent", "support:1"), "support:1"),
        (2, ("add", adapter, "../x"), "can't be a name"),
        (2, ("tag", "support", "bare"), "KEY=VALUE"),
        (0, ("tag", "support", "d=\x1b[2J"), r"d=\x1b[2J"),
        (0, ("promote", "support:1", "live"), "support@live is now support:1."),
        (0, ("promote", "support", "live"), "It was support:1."),
        (4, ("promote", "support", "prod"), "adapterctl gate support:2"),
        (3, ("rm", "support:1"), "would roll back to it"),
        (0, ("rollback", "support@live"), "is now support:1"),
        (0, ("list", "--tag", "a=b=c", "--sort", "rank"), "support:1  live"),
        (0, ("get", "support@live", "-o", out), "Wrote support:1"),
        (0, ("show", "support@live"), "First. rm"),
        (1, ("show", "support:9"), "There is no support:9"),
        (0, ("rm", "support:2"), "Removed support:2."),
        (0, ("gc",), "Deleted 1 blob,"),
        (0, ("fsck",), "0 problems"),
        (0, ("unalias", "support@live"), "Dropped support@live"),
        (0, ("protect",), "*@prod"),
        (0, ("log", "support"), "text=First. rm"),
        (0, ("init",), "The registry is ready."),
    ]:
        done = run_cli(*arguments)
        assert (done.returncode, wanted in (done.stderr if code else done.stdout)) == (
            code,
            True,
        ), done
        assert code or not done.stderr


def test_json_is_what_the_python_call_returns(adapter):
    registry = adapterctl.Registry()
    added = json.loads(run_cli("add", adapter, "support", "--json").stdout)
    assert (added["name"], added["version"], added["rank"], added["alpha"]) == ("support", 1, 8, 24)
    assert dataclasses.asdict(registry.show("support")).items() <= added.items()
    for verb in ("list", "log"):
        wanted = list(map(dataclasses.asdict, getattr(registry, verb)("support")))
        assert json.loads(run_cli(verb, "support", "--json").stdout) == wanted


def test_looking_and_promoting_import_nothing_heavy(adapter):
    adapterctl.Registry().add(adapter, "support")
    for arguments in (("list", "support"), ("show", "support"), ("promote", "support", "live")):
        done = run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert (done.returncode, "sqlalchemy" in imported) == (0, True)
        assert not imported & {"torch", "numpy", "alembic", "pydantic", "huggingface_hub", "fsspec"}


def test_bash_completes_references(adapter):
    adapterctl.Registry().add(adapter, "support")
    script = """
        adapterctl() { "$0" -m adapterctl "$@"; }
        for line in "show sup" "merge support:" "merge ./ou"; do
            COMP_WORDS="adapterctl $line" COMP_CWORD=2 _ADAPTERCTL_COMPLETE=bash_complete adapterctl
        done
    """
    found = subprocess.check_output(["bash", "-c", script, sys.executable], text=True)
    assert found.split() == ["plain,support", "plain,support:1", "file,./ou"]

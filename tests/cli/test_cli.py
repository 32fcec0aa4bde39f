import dataclasses
import json
import os
import pty
import subprocess
import sys

import pytest
import torch

import adapterctl
from tests.support.files import WEIGHTS, edit_tensors, run_cli


def test_json_is_what_the_python_call_returns(adapter, tmp_path, out):
    printed = json.loads(run_cli("merge", adapter, "-o", out, "--json").stdout)
    assert printed == dataclasses.asdict(adapterctl.merge(adapter, out, force=True))
    assert (printed["rounding"], printed["kept"] > 0.9) == ("nearest", True)
    for arguments, result in {
        ("inspect", adapter): adapterctl.inspect(adapter),
        ("verify", out, "--quick"): adapterctl.verify(out, quick=True),
        ("unmerge", out, "-o", tmp_path / "back", "--force"): adapterctl.unmerge(
            out, tmp_path / "back"
        ),
    }.items():
        assert json.loads(run_cli(*arguments, "--json").stdout) == dataclasses.asdict(result)


def test_each_command_prints_its_result_and_nothing_on_stderr(llama, tmp_path, out):
    adapter = llama.train(tmp_path / "adapter").folder
    for arguments, wanted in {
        ("inspect", adapter, "--base", llama.folder): "No problems found.",
        ("merge", adapter, "-o", out, "--dry-run"): "Would write",
        ("merge", adapter, "-o", out): "nearest (auto",
        ("verify", out): "1.000 of the adapter's effect",
        ("unmerge", out, "-o", tmp_path / "back"): "bit for bit",
    }.items():
        done = run_cli(*arguments)
        assert (done.returncode, done.stderr) == (0, "")
        assert wanted in done.stdout


def test_exit_codes(adapter, tmp_path, out):
    adapterctl.merge(adapter, out)
    (out / "config.json").write_text("{}")
    new = ("-o", tmp_path / "new")
    for code, arguments in [
        (1, ("merge", tmp_path / "absent", *new)),
        (1, ("merge", adapter, "-o", out)),
        (2, ("merge", adapter)),
        (2, ("merge", adapter, *new, "--weights", "1,2")),
        (2, ("merge", adapter, *new, "--weights", "one")),
        (3, ("merge", adapter, *new, "--base", out)),
        (3, ("verify", out)),
    ]:
        done = run_cli(*arguments)
        assert (done.returncode, "Error: " in done.stderr) == (code, True)
        assert "Traceback" not in done.stderr


def test_an_error_is_json_too(tmp_path, out):
    done = run_cli("merge", tmp_path / "absent", "-o", out, "--json")
    assert "no adapter" in json.loads(done.stdout)["error"]


def test_a_tensor_name_cannot_command_the_terminal(adapter, out):
    edit_tensors(adapter / WEIGHTS, lambda tensors: tensors.update({"\x1b]0;x\x07": torch.ones(1)}))
    assert r"\x1b]0;x\x07 is not in the base" in run_cli("merge", adapter, "-o", out).stderr


def test_a_terminal_gets_a_progress_bar(adapter, out):
    leader, follower = pty.openpty()
    command = [sys.executable, "-m", "adapterctl", "merge", adapter, "-o", out]
    subprocess.run(command, stderr=follower, env=os.environ | {"TERM": "xterm"}, check=True)
    assert b"Merging" in os.read(leader, 65536)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "pydantic", "rich"}),
        (
            ["merge", "{adapter}", "-o", "{out}"],
            {"torch", "transformers", "numba", "huggingface_hub"},
        ),
    ],
)
def test_slow_imports_stay_off_the_common_paths(arguments, unwanted, adapter, tmp_path, out):
    adapterctl.merge(adapter, tmp_path / "warm")
    arguments = [argument.format(adapter=adapter, out=out) for argument in arguments]
    done = run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "click" in imported
    assert not imported & unwanted


def test_a_name_that_the_console_lacks_is_escaped(adapter, tmp_path):
    done = run_cli("inspect", adapter.rename(tmp_path / "客服"), env={"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, r"\u5ba2\u670d" in done.stdout) == (0, True)

"""The GitHub Action, and the examples for CI."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from string import Template

import pytest
import yaml
from packaging.requirements import Requirement

from adapterctl.cli.gate import command
from tests.support.files import ROOT, unavailable

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = ACTION["runs"]["steps"]
STAND_IN = """#!{python}
import json, pathlib, sys
print(json.dumps(sys.argv[1:]))
pathlib.Path("gate-reports/gate.md").write_text("the report")
sys.exit({code})
"""


def test_actionlint_accepts_the_example_and_the_actions_own_steps(tmp_path):
    if not shutil.which("actionlint"):
        unavailable("actionlint")
    workflows = tmp_path / ".github" / "workflows"
    workflows.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    shutil.copy(ROOT / "action.yml", tmp_path)
    example = (ROOT / "examples" / "ci" / "github.yml").read_text()
    (workflows / "gate.yml").write_text(example.replace("OWNER/adapterctl@TAG", "./"))
    # actionlint reads an action's inputs and outputs, but checks steps only in a workflow.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": STEPS}
    workflow = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"gate": job}}
    (workflows / "steps.yml").write_text(yaml.safe_dump(workflow))
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    assert not any("${{" in step.get("run", "") for step in STEPS)


@pytest.mark.parametrize(
    ("code", "verdict"), [(0, "pass"), (1, "error"), (3, "refuse"), (4, "inconclusive")]
)
def test_the_action_passes_its_inputs_on_whole_and_ends_as_the_gate_does(code, verdict, tmp_path):
    (program := tmp_path / "adapterctl" / "bin" / "adapterctl").parent.mkdir(parents=True)
    program.write_text(STAND_IN.format(python=sys.executable, code=code))
    program.chmod(0o755)
    given = {"adapter": "--my $(adapter) *", "against": 'a "b"; c'}
    values = {
        f"${{{{ inputs.{n} }}}}": given.get(n, i.get("default"))
        for n, i in ACTION["inputs"].items()
    }
    env = {name: values[expression] for name, expression in STEPS[-1]["env"].items()}
    env |= {"RUNNER_TEMP": str(tmp_path), "GITHUB_OUTPUT": "out", "GITHUB_STEP_SUMMARY": "summary"}
    script = ["bash", "-eo", "pipefail", "-c", STEPS[-1]["run"]]
    assert subprocess.run(script, cwd=tmp_path, env=os.environ | env).returncode == code
    assert (tmp_path / "out").read_text() == f"verdict={verdict}\n"
    assert (tmp_path / "summary").read_text() == "the report"
    arguments = json.loads((tmp_path / "gate-reports" / "gate.json").read_text())
    parsed = command.make_context("gate", arguments[1:]).params
    assert [*parsed["references"], parsed["against"], parsed["base"]] == [*given.values(), None]
    assert not parsed["trust_remote_code"]


def test_the_gitlab_job_installs_from_git_and_keeps_the_reports_that_it_writes():
    job = yaml.safe_load((ROOT / "examples" / "ci" / "gitlab.yml").read_text())["gate"]
    parsed = command.make_context("gate", shlex.split(job["script"][-1])[2:]).params
    wanted = Requirement(Template(shlex.split(job["script"][0])[-1]).substitute(job["variables"]))
    assert (wanted.name, wanted.url[:4]) == ("adapterctl", "git+")  # Not the user's own project.
    kept = job["artifacts"]
    assert ([parsed["markdown"]], parsed["junit"]) == (kept["paths"], kept["reports"]["junit"])

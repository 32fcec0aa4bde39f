"""Set up .venv if it needs it, then run a task. Needs nothing but Python 3.11 or later.

python3 run.py demo     merge and verify the example adapter
python3 run.py test     run the tests; further arguments go to pytest
python3 run.py lint     ruff, import-linter, and mypy, also as for Windows and macOS
python3 run.py walk     install a wheel elsewhere, and take a real model through it; see its --help
python3 run.py bench    run the benchmarks; or name one, with its arguments
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")

TASKS = {
    "demo": [["python", "examples/demo.py"]],
    "test": [
        ["python", "-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
    ],
    "lint": [
        ["ruff", "check"],
        ["ruff", "format", "--check"],
        ["mypy"],
        ["mypy", "--config-file=.ci/platforms.ini", "--platform=win32"],
        ["mypy", "--config-file=.ci/platforms.ini", "--platform=darwin"],
        ["lint-imports"],
    ],
    "walk": [["python", ".ci/install.py"]],
    "bench": [["python", "-m", "benchmarks"]],
}


def run(program, *arguments):
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    # An installed package has its bytecode. Without it, each process would compile the source.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if code := subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT, env=environment):
        sys.exit(code)


def set_up():
    stamp = ENVIRONMENT / "installed-from.txt"
    wanted = str(ROOT) + "".join(
        (ROOT / n).read_text() for n in ("pyproject.toml", "constraints.txt")
    )
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. This takes a few minutes, once.", file=sys.stderr)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    run("python", "-m", "pip", "install", "--quiet", "-c", "constraints.txt", "-e", ".[dev]")
    stamp.write_text(wanted)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    set_up()
    for command in TASKS[sys.argv[1]]:
        run(*command, *sys.argv[2:])

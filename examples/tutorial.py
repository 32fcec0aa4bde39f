"""Run the commands in docs/tutorial.md, in a temporary folder and with a registry of their own.

    python examples/tutorial.py

Each must succeed, unless a comment such as `# exits 3` says otherwise.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = {"adapterctl": [sys.executable, "-m", "adapterctl"], "python": [sys.executable]}


def commands():
    """Each command's words, and the exit code that the page gives it."""
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8").replace("\\\n", "")
    for block in re.findall(r"(?s)```sh\n(.*?)```", page):
        for line in block.splitlines():
            code = re.search(r"# exits (\d)", line)
            yield shlex.split(line, comments=True), int(code[1]) if code else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "examples", Path(folder, "examples"))
        os.environ["ADAPTERCTL_HOME"] = str(Path(folder, "registry"))
        os.environ.pop("ADAPTERCTL_DB", None)
        for words, wanted in commands():
            print(f"\n$ {shlex.join(words)}", flush=True)
            code = subprocess.call([*PROGRAMS[words[0]], *words[1:]], cwd=folder)
            if code != wanted:
                sys.exit(f"It exited with {code}, and the tutorial says {wanted}.")

"""Build adapterctl, install it in an empty environment outside the checkout, and run walk.py there.

It installs the versions in constraints.txt, for the Python that runs it.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def oldest():
    """Constraints that hold each direct dependency, with the extras', at its floor."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    groups = [project["dependencies"], *(extras[n] for n in extras if n not in ("all", "dev"))]
    floors = [re.match(r"([\w-]+).*>=([\d.]+)", line) for group in groups for line in group]
    return "".join(f"{floor[1]}=={floor[2]}\n" for floor in floors)


def python_in(folder):
    """Make an empty environment. Returns a function that runs its Python."""
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    program = folder / ("Scripts" if os.name == "nt" else "bin") / "python"

    def python(*arguments):
        if code := subprocess.call([program, *arguments], cwd=folder.parent):
            sys.exit(code)

    return python


def build(work):
    """The wheel, which is built from the sdist and must hold the package's files and no others."""
    python = python_in(work / "builder")
    python("-m", "pip", "install", "build")
    python("-m", "build", "-qq", "--outdir", "dist", ROOT)
    (wheel,) = work.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    paths = (p for p in ROOT.glob("adapterctl/**/*") if p.is_file() and p.suffix != ".pyc")
    if differing := packed ^ {path.relative_to(ROOT).as_posix() for path in paths}:
        sys.exit(f"The wheel and the package differ in {sorted(differing)}.")
    return wheel.as_uri()


def install_and_walk(work, options):
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    # pip's switches that begin with "no" are on at 0. Only what is imported gets compiled.
    os.environ.update(PIP_QUIET="1", PIP_NO_COMPILE="0")
    # After a name and extras, the pip that comes with Python 3.11 takes only a URL with a host.
    git = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    source = git if options.git else build(work)
    pins = oldest() if options.oldest else (ROOT / "constraints.txt").read_text(encoding="utf-8")
    (work / "pins.txt").write_text(pins, encoding="utf-8")
    os.environ["PIP_CONSTRAINT"] = (work / "pins.txt").as_uri()
    python = python_in(work / "venv")
    python("-m", "pip", "install", f"adapterctl @ {source}")
    python(ROOT / ".ci" / "walk.py", "walk")
    python("-m", "pip", "install", f"adapterctl[all] @ {source}")
    python("-m", "pip", "check")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("run.py walk", description=__doc__)
    parser.add_argument("--oldest", action="store_true", help="use pyproject.toml's floors")
    parser.add_argument("--git", action="store_true", help="install the last commit by its URL")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir()
        install_and_walk(options.keep.resolve(), options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            install_and_walk(Path(folder), options)

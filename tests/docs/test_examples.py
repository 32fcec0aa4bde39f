"""Run each page's commands and Python, in order, in an empty folder, on tiny stand-ins.

Every example is run unless `NOT_RUN` says why it can't be, and is then only parsed. A command must
exit with 0 or with the code in its comment, and print what a `console` block shows.
"""

import ast
import multiprocessing
import re
import shutil
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.docs import standins, terminal
from tests.docs.pages import PAGES, examples, subcommand
from tests.support.files import ROOT
from tests.support.hub import serving

NOT_RUN = {
    "installs": r"^(pip|pipx|uv|git) ",
    "is one of the project's own long tasks": r"^(python3? (run\.py|-m |\.ci/)|pytest|\.ci/)",
    "needs a server, a cluster or a store": r"\b(?!hf:)[a-z0-9+]+://",
    "starts another program": r"^(llama-server|ollama|vllm|dask|hf|\S+/start\.sh) ",
    "needs a GPU": r"--device (cuda|mps)",
    "downloads data sets": r"--suite standard",
    "is for the shell itself": r"^export |_ADAPTERCTL_COMPLETE",
}


def can_run(text):
    text = re.sub(r"(?m)(^|\s)#.*", "", text)
    return not any(re.search(pattern, text) for pattern in NOT_RUN.values())


class Reader:
    """Follows a page in a folder of its own."""

    def __init__(self, process, base, folder):
        self.process, self.base, self.folder = process, base, folder
        self.call(terminal.open_page, folder)

    def call(self, function, *arguments):
        return self.process.submit(function, *arguments).result()

    def set_up(self, command):
        code, _, errors = self.call(terminal.run, "adapterctl", *command.split())
        assert code == 0, f"{command}\n{errors}"

    def provide(self, words):
        for name in {Path(word).as_posix() for word in words} & standins.FILES.keys():
            if not (self.folder / name).exists():
                make = standins.FILES[name]
                self.set_up(make) if isinstance(make, str) else make(self.base, self.folder / name)

    def follow_commands(self, commands):
        outputs = []
        for command in commands:
            if not can_run(command.text):
                parse(*command.words)
                continue
            program, *words = command.words
            assert program in ("adapterctl", "python"), f"Add {program} to NOT_RUN."
            output = words[words.index("-o") + 1] if "-o" in words else None
            self.provide(word for word in words if word != output)
            if program == "python":
                words[0] = str(ROOT / words[0])
            if output and output in outputs:  # The block lists other ways to make one thing.
                words.append("--force")
            outputs.append(output)
            code, printed, errors = self.call(terminal.run, program, *words)
            assert code == command.exits, f"{command.text}\n{printed}{errors}"
            assert printed == (command.prints or printed)
            assert not output or "--dry-run" in words or code or (self.folder / output).exists()

    def follow_python(self, source):
        statements = ast.parse(source).body
        for statement in statements if can_run(source) else ():
            nodes = list(ast.walk(statement))
            calls = (node for node in nodes if isinstance(node, ast.Call) and node.args)
            self.provide(str(getattr(call.args[0], "value", "")) for call in calls)
            read = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
            given = {name: make for name, make in standins.VARIABLES.items() if name in read}
            self.call(terminal.execute, ast.unparse(statement), given)


def parse(program, *words):
    """Check what can be checked of a command without running it."""
    if program == "adapterctl":
        command, rest = subcommand(words)
        command.make_context(command.name, rest)
    elif program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        for word in words:
            assert not re.fullmatch(r"adapterctl(\[.*])?", word), "That name may be a stranger's."
            for extras in re.findall(r"^(?:\.|adapterctl)\S*\[(.*)]", word):
                assert set(extras.split(",")) <= project["optional-dependencies"].keys()
    elif program.startswith("python"):
        assert all((ROOT / word).is_file() for word in words if word.endswith(".py"))


@pytest.fixture(scope="module")
def new_reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    base = standins.model(folder / "base")
    for number in range(7):
        standins.adapter(base, folder / f"run-{number}")
    with serving(folder) as hub:
        for name in standins.MODELS:
            hub.publish(name, base.folder)
        hub.publish("other/repo", folder / "run-0", under="runs/best/")
        environment = hub.env | {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
        spawning = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawning, terminal.start, (environment,)) as process:
            first = Reader(process, base, folder)
            for command in standins.REGISTRY:
                first.set_up(command)

            def make(own):
                shutil.copytree(folder / ".registry", own / ".registry")
                return Reader(process, base, own)

            yield make


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))])
def test_the_examples_work(page, new_reader, tmp_path):
    reader = new_reader(tmp_path)
    for example in examples(page):
        if isinstance(example, str):
            reader.follow_python(example)
        else:
            reader.follow_commands(example)

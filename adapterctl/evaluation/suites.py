"""Load a suite with its data. It is known by what it asks, not by how or where it was saved."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path

import yaml

from adapterctl.data.rows import Row, parse_rows
from adapterctl.documents import MAX_DOCUMENT_BYTES, decode, digest_of, read_document
from adapterctl.errors import InputError, size
from adapterctl.evaluation import items, settings
from adapterctl.evaluation.items import Item
from adapterctl.evaluation.settings import Generate, Harness, Passages, Recorded, Settings
from adapterctl.paths import expanded

DEFAULT = "general"
FILE = "suite.yaml"

_BUILT_IN = Path(__file__).with_name("builtin")


@dataclass(frozen=True)
class Task:
    settings: Settings
    chat: bool = False
    items: list[Item] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # Its data, or its folder for lm-eval.

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def decides(self) -> bool:
        return self.settings.max_drop is not None or self.settings.min_gain is not None

    @cached_property
    def digest(self) -> str:
        """Of all that its scores depend on here. The metric and the margins only judge them."""
        found = self.settings
        asked: list[object] = [item.content for item in self.items]
        if isinstance(found, Generate):
            asked += [found.extract, found.ignore, sorted(found.until), found.max_tokens]
        elif isinstance(found, Harness):
            included = {name: digest_of(data.hex()) for name, data in self.files.items()}
            asked += [found.source, found.shots, found.limit, included]
        elif isinstance(found, Recorded):
            asked += [found.source]
        return digest_of([found.kind, self.chat, asked])


@dataclass(frozen=True)
class Suite:
    name: str
    tasks: list[Task]
    description: str = ""

    @property
    def code(self) -> list[str]:
        """Its files for lm-eval. Even YAML is code there, by imports and Jinja with no sandbox."""
        included = (task.files for task in self.tasks if isinstance(task.settings, Harness))
        return sorted(set[str]().union(*included))

    def require_margins(self) -> None:
        """Without one, it would pass any adapter that does anything."""
        if not any(task.decides for task in self.tasks):
            raise InputError(
                f"No task of {self.name} has max_drop or min_gain, so none can refuse."
            )

    @cached_property
    def digest(self) -> str:
        """Of all that a verdict depends on."""
        rules = ((task.digest, task.settings) for task in self.tasks)
        return digest_of(
            sorted(digest_of([of, s.metric, s.rises, s.max_drop, s.min_gain]) for of, s in rules)
        )

    @cached_property
    def files(self) -> dict[str, bytes]:
        """A copy that stands alone: written to a folder, it loads to the same digest."""
        files: dict[str, bytes] = {}
        entries = []
        for number, task in enumerate(self.tasks, 1):
            entry = task.settings.model_dump(exclude_none=True)
            files |= {f"task-{number}/{name}": data for name, data in task.files.items()}
            if "data" in entry:
                entry["data"] = f"task-{number}/{next(iter(task.files))}"
            if "include" in entry:
                entry["include"] = f"task-{number}"
            entries.append(entry | ({"chat": True} if task.chat else {}))
        document = {"description": self.description, "tasks": entries}
        return {FILE: yaml.safe_dump(document, sort_keys=False).encode()} | files


def built_in() -> list[str]:
    return sorted(path.parent.name for path in _BUILT_IN.glob(f"*/{FILE}"))


def load_suite(name_or_path: str | os.PathLike[str]) -> Suite:
    """A built-in suite by its name, a suite's file, or the folder that holds a suite.yaml."""
    named = isinstance(name_or_path, str) and name_or_path in built_in()
    path = _BUILT_IN / name_or_path if named else expanded(name_or_path)
    path = path / FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(
            f"There is no suite at {path}.",
            hint=f"Give a suite's file, or one of the built-in ones: {', '.join(built_in())}.",
        )
    found = settings.parse(decode(read_document(path), path), path)
    [(commonest, times)] = Counter(task.name for task in found.tasks).most_common(1)
    if times > 1:
        raise InputError(f"{path} has two tasks named {commonest}.")
    name = (path.parent.name.strip(".") or FILE) if path.name == FILE else path.stem
    read = cache(read_document)  # Tasks often share a file.
    parsed = lru_cache(1)(lambda file: (read(file), parse_rows(read(file), file)))
    tasks = [_task(task, found.chat, path, parsed) for task in found.tasks]
    return Suite(name, tasks, found.description)


def _task(
    found: Settings, chat: bool, suite: Path, parsed: Callable[[Path], tuple[bytes, list[Row]]]
) -> Task:
    if isinstance(found, Recorded):
        return Task(found)
    chat = chat if found.chat is None else found.chat
    if isinstance(found, Harness):
        return Task(found, chat, files=_included(found.include, suite) if found.include else {})
    path = suite.parent / expanded(found.data)
    if not path.is_file():
        raise InputError(
            f"There is no file {path}, which task {found.name} reads.",
            hint=f"Its data is relative to {suite}.",
        )
    data, rows = parsed(path)
    has_prompt = not isinstance(found, Passages) or found.text is None
    return Task(found, chat and has_prompt, items.build(found, rows), {f"data{path.suffix}": data})


def _included(include: str, suite: Path) -> dict[str, bytes]:
    folder = suite.parent / expanded(include)
    if suite.resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"{suite} includes {folder}, which holds the suite itself.",
            hint="Give lm-eval's task files and their data a folder of their own.",
        )
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    kept = [n for n in names if not any(part.startswith((".", "__pycache__")) for part in n.parts)]
    if not kept:
        raise InputError(f"There are no task files in {folder}, which {suite} includes.")
    if (nbytes := sum((folder / name).stat().st_size for name in kept)) > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{suite} includes {size(nbytes)} of files; the limit is {size(MAX_DOCUMENT_BYTES)}.",
            hint="Keep large data elsewhere, and name it in the task's file by its whole path.",
        )
    return {name.as_posix(): read_document(folder / name) for name in kept}

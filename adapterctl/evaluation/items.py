"""Turn a task's rows into the text that a model sees."""

import re
from dataclasses import dataclass

from adapterctl.data import answers
from adapterctl.data.rows import Row
from adapterctl.data.templates import Template
from adapterctl.evaluation.settings import Choice, Generate, Passages


@dataclass(frozen=True, slots=True)
class Item:
    row: Row
    prompt: str | None  # None for a passage, which is scored from its start.
    endings: tuple[str, ...]  # The choices; or the one passage, completion or wanted answer.
    answer: int = 0  # The right ending.

    @property
    def content(self) -> list[object]:
        return [self.prompt, self.endings, self.answer]

    @property
    def text(self) -> str:
        return " ".join(filter(None, (self.prompt, self.endings[self.answer])))


def build(task: Choice | Passages | Generate, rows: list[Row]) -> list[Item]:
    prompts = [None] * len(rows) if task.prompt is None else _fill(task.prompt, rows)
    right = [0] * len(rows)
    if isinstance(task, Choice):
        endings = [_choices(row, task.choices) for row in rows]
        right = answers.resolve(rows, endings, task.answer, task.answer_as)
    elif isinstance(task, Passages):
        endings = [(text,) for text in _fill(task.text or task.completion or "", rows)]
    else:
        endings = [(_wanted(row, task),) for row in rows]
    return list(map(Item, rows, prompts, endings, right))[: task.limit]


def _fill(source: str, rows: list[Row]) -> list[str]:
    template = Template.parse(source)
    for row in rows:
        given = [row.text(field) for field in template.fields] or [source]
        if not any(given):
            raise row.error(f"has nothing to put in {source!r}", "Fill it in, or delete the row.")
    return [template.fill(row) for row in rows]


def _choices(row: Row, fields: str | list[str]) -> tuple[str, ...]:
    if isinstance(fields, str):
        found = row.texts(fields)
    else:
        found = ["" if row.value(field) is None else row.text(field) for field in fields]
        while found and not found[-1]:  # A row may have fewer choices than there are columns.
            found.pop()
    if len(found) < 2:
        raise row.error("has fewer than two choices")
    if not all(found):
        raise row.error("has an empty choice")
    return tuple(found)


def _wanted(row: Row, task: Generate) -> str:
    if not (answer := extract(row.text(task.answer), task.answer_extract, task.ignore)):
        matching = " that answer_extract matches" * bool(task.answer_extract)
        raise row.error(f"has no answer in {task.answer!r}{matching}")
    return answer


def extract(text: str, pattern: str | None, ignore: str | None) -> str:
    """The last match of ``pattern``, or of its group, less whatever ``ignore`` matches."""
    if pattern:
        text = next(reversed(re.findall(pattern, text)), "")
    return (re.sub(ignore, "", text) if ignore else text).strip()

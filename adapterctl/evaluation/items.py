"""Turn a task's rows into the text that a model sees."""

from dataclasses import dataclass

from adapterctl.data import answers
from adapterctl.data.rows import Row
from adapterctl.data.templates import Template
from adapterctl.evaluation.patterns import extract
from adapterctl.evaluation.settings import Choice, Generate, Passages

MAX_CHARACTERS = 250_000_000  # Of one template, filled in with each of a task's rows.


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
    used = rows[: task.limit]
    prompts = [None] * len(used) if task.prompt is None else _fill(task.prompt, used)
    right = [0] * len(used)
    if isinstance(task, Choice):  # Rows past the limit still help to tell the answers' form.
        endings = [_choices(row, task.choices) for row in rows]
        right = answers.resolve(rows, endings, task.answer, task.answer_as)
    elif isinstance(task, Passages):
        endings = [(text,) for text in _fill(task.text or task.completion or "", used)]
    else:
        endings = [(_wanted(row, task),) for row in used]
    return list(map(Item, used, prompts, endings, right))


def _fill(source: str, rows: list[Row]) -> list[str]:
    template, texts, room = Template.parse(source), [], MAX_CHARACTERS
    fields = template.fields
    for row in rows:
        values = {field: row.text(field) for field in fields}
        if not any(values.values() or [source]):
            raise row.error(f"has nothing to put in {source!r}", "Fill it in, or delete the row.")
        pieces = template.pieces(values)
        if (room := room - sum(map(len, pieces), len(pieces))) < 0:
            raise row.error(
                f"takes its task past the limit of {MAX_CHARACTERS:,} characters",
                "Set the task's limit, or split it.",
            )
        texts.append("".join(pieces))
    return texts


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
    if not (answer := extract(row.text(task.answer), task.answer_extract, task.ignore, row.where)):
        matching = " that answer_extract matches" * bool(task.answer_extract)
        raise row.error(f"has no answer in {task.answer!r}{matching}")
    return answer

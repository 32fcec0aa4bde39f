"""Find the gate's own items among rows to train on. A model that has seen them can't be judged."""

import re
from collections.abc import Iterable, Iterator

from adapterctl.data.examples import Example
from adapterctl.data.templates import Template
from adapterctl.evaluation.items import Item
from adapterctl.evaluation.settings import Passages
from adapterctl.evaluation.suites import Suite, Task

_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\w")  # In Chinese and Japanese, each character.
_FEWEST, _ENOUGH = 5, 13

Words = tuple[str, ...]


def overlaps(examples: Iterable[Example], suites: Iterable[Suite]) -> list[str]:
    """A line for each example that holds a whole item, or 13 words in a row from a longer one.

    Case, spacing and punctuation are ignored. An item of under 5 words must be a whole message.
    """
    runs: dict[Words, str] = {}
    for suite in suites:
        for task in suite.tasks:
            for number, item in enumerate(task.items, 1):
                words, name = _words(_own_text(task, item)), f"{task.name} in {suite.name}"
                for run in _runs(words, min(len(words), _ENOUGH)) if words else ():
                    runs[run] = f"item {number} of {name}"
    openings = {run[:_FEWEST] for run in runs}

    def find(words: Words) -> Iterator[str | None]:
        yield runs.get(words)
        for start, opening in enumerate(_runs(words, _FEWEST)):
            if opening in openings:
                yield from (runs.get(words[start : start + n]) for n in range(_FEWEST, _ENOUGH + 1))

    problems = []
    for example in examples:
        texts = [*example.texts, " ".join(example.texts)]
        if found := next((item for text in texts for item in find(_words(text)) if item), None):
            problems.append(f"{example.where}, holds {found}.")
    return problems


def _own_text(task: Task, item: Item) -> str:
    """Without the template's wording, which says nothing of the item and is easily changed."""
    fields = Template.parse(getattr(task.settings, "prompt", None) or "").fields
    passage = item.endings if isinstance(task.settings, Passages) else ()
    return " ".join([*map(item.row.text, fields), *passage]) or item.text


def _words(text: str) -> Words:
    return tuple(_WORD.findall(text.casefold()))


def _runs(words: Words, length: int) -> Iterator[Words]:
    return (words[start : start + length] for start in range(len(words) - length + 1))

"""Which choice each row's answer names: by its index, its letter or its text.

One form must fit the whole file. Row by row, "2" among the choices 1, 2 and 3 could mean either.
"""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from adapterctl.data.rows import Row

Form = Literal["index", "number", "letter", "text"]

_WHOLE = re.compile(r"(\d{1,6})(\.0+)?", re.ASCII)
_LETTER = re.compile(r"\(?([a-z])[.)]?", re.ASCII | re.IGNORECASE)
_ENOUGH_TO_EXPECT_A_ZERO = 20
_SAY_WHICH = "Set the task's answer_as to index (from 0), number (from 1), letter or text."


def _index(answer: str, choices: Sequence[str]) -> int:
    return int(found[1]) if (found := _WHOLE.fullmatch(answer)) else -1


def _letter(answer: str, choices: Sequence[str]) -> int:
    return ord(found[1].lower()) - ord("a") if (found := _LETTER.fullmatch(answer)) else -1


def _text(answer: str, choices: Sequence[str]) -> int:
    stripped = [choice.strip() for choice in choices]
    alike = {choice for choice in stripped if choice.casefold() == answer.casefold()}
    wanted = alike.pop() if len(alike) == 1 else answer
    return stripped.index(wanted) if wanted in stripped else -1


_READERS: dict[Form, Callable[[str, Sequence[str]], int]] = {
    "index": _index,
    "number": lambda answer, choices: _index(answer, choices) - 1,
    "letter": _letter,
    "text": _text,
}


def resolve(
    rows: Sequence[Row], choices: Sequence[Sequence[str]], field: str, form: Form | None
) -> list[int]:
    """The index of each row's right choice. Counting from 1 must be asked for."""
    answers = [row.text(field).strip() for row in rows]

    def read(form: Form) -> list[int | None]:
        found = map(_READERS[form], answers, choices)
        return [n if 0 <= n < len(among) else None for n, among in zip(found, choices, strict=True)]

    forms: list[Form] = [form] if form else ["index", "letter", "text"]
    readings = {form: read(form) for form in forms}
    best = min(readings, key=lambda form: readings[form].count(None))
    found = readings[best]
    if None in found:
        at = found.index(None)
        raise rows[at].error(
            f"has the answer {answers[at][:40]!r}, "
            f"which is not the {best} of one of its {len(choices[at])} choices",
            f"Every row must give its answer in the same form. {_SAY_WHICH}",
        )
    if not form and best == "index" and len(rows) >= _ENOUGH_TO_EXPECT_A_ZERO and 0 not in found:
        readings["number"] = read("number")
    for other, reading in readings.items():
        if None not in reading and reading != found:
            at = next(n for n, index in enumerate(found) if index != reading[n])
            raise rows[at].error(
                f"has the answer {answers[at][:40]!r}, which could be a choice's {best} or {other}",
                _SAY_WHICH,
            )
    return [index for index in found if index is not None]

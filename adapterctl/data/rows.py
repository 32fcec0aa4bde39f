"""Read examples from a JSON Lines file."""

import io
from dataclasses import dataclass
from pathlib import Path

from adapterctl.documents import Json, parse_object, read_document
from adapterctl.errors import InputError


@dataclass(frozen=True, slots=True)
class Example:
    prompt: str | list[Json]  # Text, or a conversation. It is not scored.
    completion: str


def read_examples(path: Path) -> list[Example]:
    """Each row has ``prompt`` and ``completion``, or ``messages``, or ``text``."""
    try:
        text = read_document(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8: {error.reason} at byte {error.start}.") from error
    examples = [
        _example(parse_object(line.encode(), where := f"{path}, line {number},"), where)
        for number, line in enumerate(io.StringIO(text, newline=None), 1)
        if line.strip()
    ]
    if not examples:
        raise InputError(f"{path} has no rows.")
    return examples


def _example(row: Json, where: str) -> Example:
    match {name.strip().lower(): value for name, value in row.items()}:
        case {"prompt": str(prompt), "completion": str(completion)}:
            return Example(prompt, completion)
        case {"messages": [*turns, {"role": "assistant", "content": str(answer)}]} if turns:
            return Example(turns, answer)
        case {"text": str(text)} if text:
            return Example("", text)
    raise InputError(
        f"{where} needs prompt and completion, or text, or messages that end with the assistant's."
    )

"""Read rows to learn or to score: text, a prompt and its completion, or a conversation."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from adapterctl.data.rows import Row, parse_cell, read_rows
from adapterctl.documents import Json, digest_of

_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")  # As a list, or in a table's cell.


@dataclass(frozen=True, slots=True)
class Example:
    where: str
    prompt: str = ""  # It is not scored.
    completion: str = ""  # Or the whole of a text.
    messages: tuple[Json, ...] = ()  # In place of those two.
    answers: tuple[int, ...] = ()  # Which of the messages are scored.
    tools: list[Json] | None = None

    @property
    def texts(self) -> list[str]:
        said = [message.get("content") or "" for message in self.messages]
        return said or [self.prompt, self.completion]


def read_examples(path: Path, chat: bool = False) -> list[Example]:
    """``chat`` makes a prompt and its completion the two turns of a conversation."""
    return [_example(row, chat) for row in read_rows(path)]


def digest(examples: list[Example]) -> str:
    """Of what they say, however the file was saved."""
    said = ([e.prompt, e.completion, e.messages, e.answers, e.tools] for e in examples)
    return digest_of([digest_of(json.dumps(each, sort_keys=True)) for each in said])


def _example(row: Row, chat: bool) -> Example:
    def has(name: str) -> bool:  # A table has an empty cell where a row lacks a field.
        return row.has(name) and row.value(name) not in (None, "")

    tools = _listed(row, "tools") if has("tools") else None
    if has("messages"):
        return _conversation(row, _messages(row, "messages"), 0, tools)
    if has("completion") and has("prompt"):
        if _MESSAGES.match(str(row.value("prompt"))):
            asked = _messages(row, "prompt")
            return _conversation(row, asked + _messages(row, "completion"), len(asked), tools)
        prompt, completion = row.text("prompt"), row.text("completion")
        if not chat:
            return Example(row.where, prompt, completion)
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        return _conversation(row, turns, 1, tools)
    if has("text") and not (has("prompt") or has("completion")) and row.text("text").strip():
        return Example(row.where, completion=row.text("text"))
    filled = ", ".join(repr(name) for name in row.fields if has(name)) or "nothing"
    raise row.error("needs messages, or a prompt and a completion, or text", f"It has {filled}.")


def _listed(row: Row, name: str) -> list[Json]:
    value = row.value(name)
    if isinstance(value, str):  # From a table's cell.
        value = parse_cell(value)
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise row.error(f"needs a JSON list of objects in {name!r}")
    return value


def _messages(row: Row, name: str) -> list[Json]:
    messages = []
    for fields in _listed(row, name):
        turn = Row(fields, row.path, row.line)
        calls_only = fields.get("tool_calls") and not fields.get("content")
        content = "" if calls_only else turn.text("content")
        # Exported tables give every message every field, and templates test for their presence.
        rest = {k: v for k, v in fields.items() if v is not None and k.lower() != "content"}
        if fields.get("tool_calls"):
            rest["tool_calls"] = list(map(_call, _listed(turn, "tool_calls")))
        messages.append(rest | {"role": turn.text("role").strip().lower(), "content": content})
    return messages


def _call(call: Json) -> Json:
    """OpenAI's format has the arguments as text. A template would quote that a second time."""
    if isinstance(function := call.get("function"), dict):
        return call | {"function": _call(function)}
    arguments = call.get("arguments")
    return (
        call | {"arguments": parse_cell(arguments or "{}")} if isinstance(arguments, str) else call
    )


def _conversation(row: Row, messages: list[Json], first: int, tools: list[Json] | None) -> Example:
    """The assistant's messages from ``first`` on are scored, unless they have a weight of 0."""
    said = [message["role"] == "assistant" for message in messages]
    answers = [n for n in range(first, len(said)) if said[n] and messages[n].get("weight") != 0]
    if not answers or said[0] or not said[-1]:
        raise row.error("needs messages that start with a prompt and end with the assistant's")
    return Example(row.where, messages=tuple(messages), answers=tuple(answers), tools=tools)

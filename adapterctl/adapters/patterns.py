"""Match modules against the names and regular expressions in a config, as PEFT does."""

import functools
import json
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable

from adapterctl.documents import Json
from adapterctl.errors import InputError

MAX_SECONDS = 5.0  # For a config's expressions to give up on a few names. Real ones take 1 ms.

_LITERAL = re.compile(r"\^?(?:[\w.]|\\\.)*")  # A bare dot stands for any one character.
_TRIED_NAMES = 8
# No name ends in two newlines, so each expression has to try every way of matching.
_TRIAL = """
import json, re, sys
expressions, names = json.load(sys.stdin)
for expression in map(re.compile, expressions):
    for name in names:
        expression.fullmatch(name + "\\n\\n")
"""


def is_literal(pattern: str) -> bool:
    return _LITERAL.fullmatch(pattern) is not None


def at_end(pattern: str) -> str:
    """What PEFT makes of a key of rank_pattern or alpha_pattern."""
    return rf"(.*\.)?({pattern})$"


def _ends(name: str) -> list[str]:
    """The name, and what follows each of its dots."""
    return [name, *(name[dot.end() :] for dot in re.finditer(r"\.", name))]


class Names:
    """A setting such as target_modules: the ends of names, or one expression for whole ones."""

    def __init__(self, setting: str | Iterable[str] | None) -> None:
        self._expression = re.compile(setting) if isinstance(setting, str) else None
        self._ends = set(() if self._expression else setting or ())

    def __contains__(self, module: str) -> bool:
        if self._expression:
            return self._expression.fullmatch(module) is not None
        return not self._ends.isdisjoint(_ends(module))


class Patterns:
    """Values by pattern. There may be one for each module, so literal ones are looked up."""

    def __init__(self, values: dict[str, int] | dict[str, float]) -> None:
        self._values, self._in_order = values, list(values.values())
        self._expressions: list[tuple[int, re.Pattern[str]]] = []
        # By length, then by where the bare dots are, then by text and whether it has a caret.
        self._literals: dict[int, dict[tuple[int, ...], dict[tuple[str, bool], int]]]
        self._literals = defaultdict(lambda: defaultdict(dict))
        for order, pattern in enumerate(values):
            if not is_literal(pattern):
                self._expressions.append((order, re.compile(at_end(pattern))))
                continue
            marked = pattern.removeprefix("^").replace(r"\.", "/")
            dots = tuple(dot.start() for dot in re.finditer(r"\.", marked))
            text = (marked.replace("/", "."), pattern.startswith("^"))
            self._literals[len(marked)][dots].setdefault(text, order)

    def get(self, module: str, default: float) -> float:
        """Of the first pattern that reaches the name's end, from its start or from after a dot."""
        if not self._values:
            return default
        first = none = len(self._values)
        for end in _ends(module):
            for dots, orders in self._literals.get(len(end), {}).items():
                letters = list(end)
                for at in dots:
                    letters[at] = "."
                for caret in {False, end == module}:
                    first = min(first, orders.get(("".join(letters), caret), none))
        first = next((n for n, e in self._expressions if n < first and e.match(module)), first)
        return self._values.get(module, default) if first == none else self._in_order[first]


def refuse_endless(config: Json, names: Collection[str], where: str) -> None:
    """Some expressions take years on one name, and only a process of its own can be stopped.

    PEFT will match them with `re`. So a trial with `regex`, which has a timeout, would prove
    nothing: it is done at once with many that `re` never finishes.
    """
    fields = {
        **{f: [config[f]] for f in ("target_modules", "exclude_modules") if _is(config, f, str)},
        **{f: list(config[f]) for f in ("rank_pattern", "alpha_pattern") if _is(config, f, dict)},
    }
    for field, patterns in fields.items():
        if found := [pattern for pattern in patterns if not is_literal(pattern)]:
            kinds = {re.sub(r"\d", "0", name) for name in names}
            longest = sorted(kinds, key=lambda name: (-len(name), name))[:_TRIED_NAMES]
            expressions = map(at_end, found) if field.endswith("pattern") else found
            if not _finishes(tuple(expressions), tuple(longest)):
                raise InputError(
                    f"The {field} of {where} takes over {MAX_SECONDS:g} s to match one name.",
                    hint="Write it without a repeat inside a repeat, such as (.*)*.",
                )


def _is(config: Json, field: str, kind: type) -> bool:
    return isinstance(config.get(field), kind)


@functools.lru_cache(maxsize=64)  # A fleet's adapters share their settings.
def _finishes(expressions: tuple[str, ...], names: tuple[str, ...]) -> bool:
    import subprocess

    command, job = [sys.executable, "-I", "-S", "-c", _TRIAL], json.dumps([expressions, names])
    try:
        subprocess.run(command, input=job.encode(), capture_output=True, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True

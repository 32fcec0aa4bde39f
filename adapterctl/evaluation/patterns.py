"""A suite's regular expressions, which pick answers out of text within a time limit."""

import math
import re

import regex

from adapterctl.errors import InputError

MAX_SECONDS = 2  # Of processor time, on one text.
_MOST_UNROLLED = 3_000_000
_REPEAT = re.compile(r"\{(\d+)")
_OF_GROUP = re.compile(r"[)\s]\{(\d+)|\)\s*\+")  # In verbose mode, space may come between.


def checked(pattern: str) -> str:
    """Raises ValueError, with the reason. The syntax is that of `re`, which has no time limit."""
    # `regex` writes each repeat out as it compiles, and one inside another multiplies them.
    largest = max(map(float, _REPEAT.findall(_OF_GROUP.sub("", pattern))), default=0) + 1
    nested = math.prod(float(least or 1) + 1 for least in _OF_GROUP.findall(pattern))
    if len(pattern) * largest * nested > _MOST_UNROLLED:
        raise ValueError("has too many repeats. Write some of them with *")
    try:
        groups = max(re.compile(pattern).groups, regex.compile(pattern).groups)
    except Exception as error:  # Bad flags and deep nesting have errors of their own.
        raise ValueError(f"is not a regular expression: {error}") from error
    if groups > 1:
        raise ValueError("has more than one group. Write the others as (?:...)")
    return pattern


def extract(text: str, pattern: str | None, ignore: str | None, where: str) -> str:
    """The last match of ``pattern``, or of its group, less whatever ``ignore`` matches."""
    try:
        if pattern:
            text = next(reversed(regex.findall(pattern, text, timeout=MAX_SECONDS)), "")
        return str(regex.sub(ignore, "", text, timeout=MAX_SECONDS) if ignore else text).strip()
    except TimeoutError:
        raise InputError(
            f"{where}: the task's regular expressions take over {MAX_SECONDS} s on its answer.",
            hint="Look for a repeat inside another, as in (a+)+, and write it as one.",
        ) from None

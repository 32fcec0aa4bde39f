"""The errors that users see. Each carries the exit code that the CLI ends with."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_LISTED_IN_FULL = 20


class AdapterctlError(Exception):
    """A summary line, every problem that was found, and what to do about them."""

    exit_code = 1

    def __init__(self, summary: str, problems: Iterable[str] = (), hint: str = "") -> None:
        self.summary = summary
        self.problems = tuple(problems)
        self.hint = hint
        super().__init__("\n  ".join(filter(None, (summary, *condense(self.problems), hint))))

    @property
    def lines(self) -> list[str]:
        """The error as problems for a larger one to list."""
        if self.problems:
            return [f"{self.summary} {problem}" for problem in self.problems]
        return [f"{self.summary} {self.hint}".strip()]


class InputError(AdapterctlError):
    """Could not run: bad or missing input, or trouble with the disk or the network."""


class UsageError(AdapterctlError):
    """The arguments make no sense, whatever the files hold."""

    exit_code = 2


class RefusedError(AdapterctlError):
    """Ran, and found that the result would be wrong."""

    exit_code = 3


class InconclusiveError(AdapterctlError):
    """There is too little evidence to decide."""

    exit_code = 4


@contextmanager
def io_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise InputError(f"{where}{error.strerror or error}.") from error


def condense(problems: Sequence[str]) -> list[str]:
    """A long list with the problems that differ only in a layer's number folded together."""
    if len(problems) <= _LISTED_IN_FULL:
        return list(problems)
    alike = defaultdict(list)
    for problem in problems:
        alike[re.sub(r"\.\d+\.", ".", problem)].append(problem)
    return [
        first + (f" The same in {count(len(rest), 'other layer')}." if rest else "")
        for first, *rest in alike.values()
    ]


def install_hint(extra: str) -> str:
    """Names the libraries themselves: on a package index, `adapterctl` may be someone else's."""
    from importlib.metadata import requires

    declared = (line.partition(";") for line in requires("adapterctl") or ())
    names = (name.strip() for name, _, marker in declared if extra in re.split("['\"]", marker))
    wanted = " ".join(f'"{name}"' for name in names)
    return f"Run `pip install {wanted}` in adapterctl's environment, for its [{extra}] extra."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[str], shown: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    rest = f" and {len(listed) - shown:,} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest


def size(nbytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} bytes"

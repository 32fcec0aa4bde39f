"""What every command shares: ``--json``, exit codes, progress and plain-text output."""

import contextlib
import functools
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import click

from adapterctl.errors import AdapterctlError, InputError

Result = TypeVar("Result")

_INTERRUPTED = 130
_MOST_INDENTED = 1000  # A longer list gets a line for each item, since indenting is slow.
_NO_PROGRESS_BARS = (
    "HF_HUB_DISABLE_PROGRESS_BARS",
    "HF_DATASETS_DISABLE_PROGRESS_BARS",
    "TQDM_DISABLE",
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def verb(
    render: Callable[[Result], Iterable[str]],
) -> Callable[[Callable[..., Result]], Callable[..., None]]:
    """Add ``--json`` to a function that returns a result, and turn errors into exit codes."""

    def decorate(function: Callable[..., Result]) -> Callable[..., None]:
        @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        @functools.wraps(function)
        def run(as_json: bool, **arguments: Any) -> None:
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            if not sys.stderr.isatty():
                for switch in _NO_PROGRESS_BARS:
                    os.environ.setdefault(switch, "1")
            try:
                with _interrupted_by_sigterm(), contextlib.redirect_stdout(sys.stderr):
                    result = function(**arguments)
            except KeyboardInterrupt:
                say("Interrupted.", err=True)
                sys.exit(_INTERRUPTED)
            except MemoryError:
                _fail(InputError("Ran out of memory."), render, as_json)
            except AdapterctlError as error:
                _fail(error, render, as_json)
            else:
                say(_as_json(result) if as_json else "\n".join(render(result)))

        return run

    return decorate


def _fail(error: AdapterctlError, render: Callable[[Any], Iterable[str]], as_json: bool) -> None:
    result = getattr(error, "result", None)
    if as_json:
        found = {"error": error.summary, "problems": error.problems, "hint": error.hint}
        say(_as_json((_fields(result) if result else {}) | found))
    elif result:
        say("\n".join(render(result)))
    say(f"Error: {error}", err=True)
    sys.exit(error.exit_code)


def _fields(result: Any) -> dict[str, Any]:
    return {name: getattr(result, name) for name in result.__dataclass_fields__}


def _as_json(value: object, indent: int | None = 2) -> str:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, list) and len(value) > _MOST_INDENTED:
        return "[\n" + ",\n".join(_as_json(item, None) for item in value) + "\n]"
    text = json.dumps(value, default=_fields)
    return json.dumps(json.loads(text, parse_constant=lambda name: None), indent=indent)


def say(text: str, err: bool = False) -> None:
    """Print text. Names from users' files can't send the terminal commands."""
    click.echo(_CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text), err=err)


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def progress_bar(label: str, in_bytes: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    """A callback that draws a bar on stderr from its first call; None off a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    amount = progress.DownloadColumn() if in_bytes else progress.TaskProgressColumn()
    columns = (progress.BarColumn(), amount, progress.TimeRemainingColumn())
    bar = progress.Progress(label, *columns, console=console.Console(stderr=True), transient=True)
    task = bar.add_task(label)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start() if done < total else bar.stop()

    try:
        yield update
    finally:
        bar.stop()


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def figure(value: float | None, spec: str = ".3f") -> str:
    return "-" if value is None else format(value, spec)

"""Split a file's text into records, each with the line that it starts on."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adapterctl.documents import MAX_DOCUMENT_BYTES, Json
from adapterctl.errors import InputError, count

Records = Iterator[tuple[int, Json]]

_DELIMITERS = ",;\t|"
_DECLARED = re.compile(r'sep=([^" \n])\n')  # Excel's way to name the delimiter.
_QUOTED = r'"(?:[^"]|"")*+"'
_NUMBER = re.compile(r"[-+]?[\d.]++([eE][-+]?\d+)?\s*")
_SPACE = re.compile(r"\s*")


def json_records(text: str, path: Path) -> Records:
    """Objects one after another, as in JSON Lines, or in one array."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    at, line = _skip(text, 0), 1
    in_array, counted = text.startswith("[", at), 0
    at = _skip(text, at + in_array)
    while at < len(text) and not (in_array and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}, is not valid JSON: {error}.") from error
        if not isinstance(value, dict):
            raise InputError(f"{path}, line {line}, must hold an object with named fields.")
        yield line, value
        at = _skip(text, at)
        at = _skip(text, at + text.startswith(",", at))
    if in_array and text[at:].strip() != "]":
        line += text.count("\n", counted, at)
        fault = "goes on after the array has ended" if text[at:] else "ends inside the array"
        raise InputError(f"{path}, line {line}, {fault}.")


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    assert space is not None
    return space.end()


def _object(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"it gives {_repeated([name for name, _ in pairs])!r} twice")
    return found


def _repeated(names: list[str]) -> str | None:
    return next((name for name, times in Counter(names).items() if times > 1), None)


def delimited_records(text: str, path: Path) -> Records:
    """A header and its rows, as CSV or TSV."""
    lines = _cells(text, path)
    top, header = next(lines, (0, []))
    header = [name.strip() for name in header]
    if twice := _repeated([name for name in header if name]):
        raise InputError(f"{path}, line {top}, has two columns named {twice!r}.")
    named = max((number for number, name in enumerate(header, 1) if name), default=0)
    for line, cells in lines:
        if len(cells) < named or any(cell.strip() for cell in cells[named:]):
            raise InputError(
                f"{path}, line {line}, has {count(len(cells), 'cell')}, "
                f"and the header on line {top} names {count(named, 'column')}.",
                hint="Put the header first, and quote each cell that holds the delimiter.",
            )
        if [cell.strip() for cell in cells] == header:
            raise InputError(f"{path}, line {line}, repeats the header.", hint="Delete that line.")
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _cells(text: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    if declared := _DECLARED.match(text):
        text = text[declared.end() - 1 :]
    header = next((line for line in io.StringIO(text) if line.strip()), "")
    header = re.sub(_QUOTED, '""', header)
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiter = declared[1] if declared else max(usual + _DELIMITERS, key=header.count)
    # A leading space is part of a completion, unless the header is spaced that way too.
    if spaced := f"{delimiter} " in header.rstrip(f"{delimiter} \n"):
        _refuse_unclear_spaces(text, delimiter, path)
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=spaced
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}, has a stray quotation mark: {error}.",
            hint='Put the whole cell in quotation marks, and write each one inside it as "".',
        ) from error


def _refuse_unclear_spaces(text: str, delimiter: str, path: Path) -> None:
    """Spaces before a cell are dropped. That is safe only if they are one after each delimiter."""
    mark = re.escape(delimiter)
    cell = re.compile(rf"(\n|{mark})( *+)({_QUOTED}|[^\n{mark}]*+)")
    start = text.find("\n", _skip(text, 0)) % (len(text) + 1)  # The header's end.

    def cells() -> Iterator[re.Match[str]]:
        return (found for found in cell.finditer(text, start) if found[3])

    even = all(found[2] for found in cells() if found[1] == delimiter)
    for found in cells():
        allowed = " " * (even and found[1] == delimiter)
        if found[2] not in ("", allowed) and found[3][0] != '"' and not _NUMBER.fullmatch(found[3]):
            line = text.count("\n", 0, found.start(2)) + 1
            raise InputError(
                f"{path}, line {line}, has a space before {found[3][:40]!r} that may or may not "
                "be part of it, since the header has spaces between its cells.",
                hint="Take the spaces between cells out of the file, or quote the cell's text.",
            )

"""Read rows from JSON Lines, JSON, CSV and TSV files."""

import ast
import contextlib
import itertools
import json
import math
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adapterctl.data import formats
from adapterctl.documents import Json, decode, read_document
from adapterctl.errors import InputError, some

MAX_ROWS = 2_000_000

_LONGEST_PRINTED = 1_000_000  # Python's parser takes hundreds of bytes for each character.
_SURROGATE = re.compile("[\ud800-\udfff]")
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")\s*+,?|['"].*""", re.DOTALL)
_OF_STRINGS = re.compile(r"""\s*\[\s*['"]""")
_ABSENT = object()


@dataclass(frozen=True, slots=True)
class Row:
    """Fields are found whatever their case, and ``a.b`` is the field ``b`` inside ``a``."""

    fields: Json
    path: Path
    line: int

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def error(self, fault: str, hint: str = "") -> InputError:
        return InputError(f"{self.where}, {fault}.", hint=hint)

    def has(self, name: str) -> bool:
        return self._find(self.fields, name) is not _ABSENT

    def value(self, name: str) -> Any:
        if (found := self._find(self.fields, name)) is _ABSENT:
            raise self.error(f"has no field {name!r}", f"It has {some(map(repr, self.fields), 8)}.")
        return found

    def text(self, name: str) -> str:
        return self._as_text(self.value(name), name)

    def texts(self, name: str) -> list[str]:
        """A list. In a table's cell it is written as JSON, or as Python or NumPy prints it."""
        value = self.value(name)
        if isinstance(value, str):
            value = parse_cell(value)
        if not isinstance(value, list):
            raise self.error(
                f"has {_shown(value)} in {name!r}, where a list belongs", 'Write it as ["a", "b"].'
            )
        return [self._as_text(entry, name) for entry in value]

    def number(self, name: str) -> float:
        text = self.text(name).strip().lower()
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float({"true": "1", "false": "0"}.get(text, text))):
                return number
        raise self.error(
            f"has {_shown(text)} in {name!r}, where a number belongs", "Write it as in 0.25."
        )

    def _as_text(self, value: object, name: str) -> str:
        # Python writes a missing cell of a table as NaN.
        if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
            return json.dumps(value)
        if not isinstance(value, str):
            raise self.error(f"has {_shown(value)} in {name!r}, where text belongs")
        if _SURROGATE.search(value):
            raise self.error(f"has half of a UTF-16 surrogate pair in {name!r}")
        return value

    def _find(self, fields: object, name: str) -> Any:
        if not isinstance(fields, dict):
            return _ABSENT
        if name in fields:
            return fields[name]
        alike = [key for key in fields if key.strip().casefold() == name.strip().casefold()]
        if len(alike) > 1:
            raise self.error(f"has both {' and '.join(map(repr, alike))}, so {name!r} is ambiguous")
        if alike:
            return fields[alike[0]]
        outer, dot, inner = name.partition(".")
        return self._find(self._find(fields, outer), inner) if dot else _ABSENT


def parse_cell(text: str) -> object:
    """The JSON value that it spells, or that Python or NumPy printed. Other text stays as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > _LONGEST_PRINTED:
        return text
    # NumPy puts no commas between a list's strings, and Python would join them into one.
    source = _STRING.sub(r"\1,", text) if _OF_STRINGS.match(text) else text
    faults = (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError)
    with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(source.strip())))
    return text


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:37]}..."


def read_rows(path: Path) -> list[Row]:
    return parse_rows(read_document(path), path)


def parse_rows(data: bytes, path: Path) -> list[Row]:
    """Every row, or an error. A file is read as JSON unless its name ends in .csv or .tsv."""
    delimited = path.suffix.lower() in (".csv", ".tsv")
    split = formats.delimited_records if delimited else formats.json_records
    records = itertools.islice(split(decode(data, path), path), MAX_ROWS + 1)
    rows = [Row(fields, path, line) for line, fields in records]
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path} has more rows than the limit of {MAX_ROWS:,}.")
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows

"""docs/performance.md, where figures are kept. A comment marks each measured block."""

import pkgutil
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")

_BLOCK = re.compile(r"<!-- (?P<name>\w+\.\w+) -->\n(?P<text>.*?)<!-- end -->", re.DOTALL)
_HEADING = re.compile(r"^#+ (.+)", re.MULTILINE)


def table(header, rows):
    head, *body = ("| " + " | ".join(map(str, cells)) + " |" for cells in [header, *rows])
    return "\n".join([head, "|---" * len(header) + "|", *body])


def names():
    return [block["name"] for block in _BLOCK.finditer(PAGE.read_text(encoding="utf-8"))]


def measure(name, work):
    """The block ``module.function`` is what that function returns."""
    return pkgutil.resolve_name(f"benchmarks.{name}")(work)


def put(name, text):
    def replace(block):
        return f"<!-- {name} -->\n{text}\n\n<!-- end -->" if block["name"] == name else block[0]

    PAGE.write_text(_BLOCK.sub(replace, PAGE.read_text(encoding="utf-8")), encoding="utf-8")


def speed_ups():
    """By heading: each row's first cell, and its figure in a column "Faster than ..."."""
    text, found = PAGE.read_text(encoding="utf-8"), {}
    for block in _BLOCK.finditer(text):
        lines = [line for line in block["text"].splitlines() if line.startswith("| ")]
        header, *rows = [line[2:-2].split(" | ") for line in lines] or [[]]
        for column, title in enumerate(header):
            if title.startswith("Faster than"):
                heading = _HEADING.findall(text, 0, block.start())[-1]
                ratios = [(row[0], float(row[column][:-1])) for row in rows if row[column]]
                found.setdefault(heading, []).extend(ratios)
    return {heading: ratios for heading, ratios in found.items() if ratios}

"""Lay the sizes of an adapter's updates out by layer and module."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from markupsafe import Markup

SHADES = 10

_IN_LAYER = re.compile(r"(?:(?P<stack>.*?)\.)??(?P<layer>[0-9]{1,6})(?:\.(?P<part>.+))?", re.DOTALL)
_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_AS_DATA_FLOWS = ("q", "query", "k", "key", "v", "value", "o", "out", "gate", "up", "down")
_MOST_LABELS = 16


Cell = tuple[int, int | str, str]
"""Its layer; its shade, or "x" when its size is unknown; its size, or "" when it is unchanged."""


@dataclass(frozen=True, slots=True)
class Stack:
    """Layers that follow one another: a decoder's, say, or a vision tower's."""

    name: str
    layers: list[int]
    rows: dict[str, list[Cell]]

    @property
    def labelled(self) -> list[int]:
        return self.layers[:: math.ceil(len(self.layers) / _MOST_LABELS)]

    def markup(self, part: str) -> Markup:
        """A row's cells. They hold only our own figures, and would double a template's time."""
        cells = [
            f'<td class="s{shade}" title="layer {layer}: {size}">{size}</td>'
            if size
            else "<td></td>"
            for layer, shade, size in self.rows[part]
        ]
        return Markup("".join(cells))


@dataclass(frozen=True, slots=True)
class HeatMap:
    stacks: list[Stack]
    others: dict[str, Cell]  # Embeddings, heads and whatever else is in no layer.
    largest: str | None
    has_unknown: bool


def lay_out(sizes: Mapping[str, float | None], spec: str = ".3g") -> HeatMap:
    """Modules that differ only in a later number, as experts do, share a cell."""
    stacks: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    others = {}
    for module, found in sizes.items():
        size = math.nan if found is None else found
        if place := _place(module):
            stack, part, layer = place
            row = stacks[stack][part]
            row[layer] = math.hypot(row.get(layer, 0), size)
        else:
            others[module] = size
    rows = (row for parts in stacks.values() for row in parts.values())
    every = [*others.values(), *(size for row in rows for size in row.values())]
    largest = max(filter(math.isfinite, every), default=None)

    def cell(layer: int, size: float | None) -> Cell:
        if size is None or not math.isfinite(size):
            return layer, "x", "" if size is None else "size unknown"
        return layer, min(int(SHADES * size / (largest or 1)), SHADES - 1), format(size, spec)

    def laid_out(name: str, parts: dict[str, dict[int, float]]) -> Stack:
        layers = sorted({layer for row in parts.values() for layer in row})
        ordered = ((part, parts[part]) for part in sorted(parts, key=_order))
        cells = {p: [cell(n, row.get(n)) for n in layers] for p, row in ordered}
        return Stack(name, layers, cells)

    return HeatMap(
        [laid_out(*stack) for stack in sorted(stacks.items())],
        {name: cell(0, size) for name, size in sorted(others.items())},
        None if largest is None else format(largest, spec),
        not all(map(math.isfinite, every)),
    )


@functools.lru_cache(maxsize=1 << 15)  # Adapters on one base have the same modules.
def _place(module: str) -> tuple[str, str, int] | None:
    if found := _IN_LAYER.fullmatch(module):
        return found["stack"] or "", _NUMBER.sub("*", found["part"] or "*"), int(found["layer"])
    return None


def _order(part: str) -> tuple[bool, str, int, str]:
    parent, _, leaf = part.rpartition(".")
    role = leaf.partition("_")[0]
    place = _AS_DATA_FLOWS.index(role) if role in _AS_DATA_FLOWS else len(_AS_DATA_FLOWS)
    return "att" not in part.lower(), parent, place, leaf

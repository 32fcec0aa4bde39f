"""Which version was made from which, and a drawing of the generations round each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from adapterctl.registry.snapshot import Member
from adapterctl.registry.values import Parent, Version

WIDTH, HEIGHT = 184, 32  # Of a node, in pixels.
_ACROSS, _DOWN = WIDTH + 44, HEIGHT + 10
_GENERATIONS = 2  # To either side.
_MOST_IN_A_GENERATION = 8


class Relative(NamedTuple):
    label: str
    name: str | None = None  # None for one that was removed, or was never in this registry.
    number: int = 0


@dataclass(frozen=True, slots=True)
class Drawing:
    nodes: dict[Relative, tuple[int, int]]  # Their top left corners.
    edges: str  # An SVG path.
    width: int
    height: int
    left_out: int


def _relative(version: Version | Member) -> Relative:
    return Relative(f"{version.name}:{version.version}", version.name, version.version)


class Lineage:
    def __init__(self, members: Sequence[Member]) -> None:
        wanted = {parent.digest for member in members for parent in member.parents}
        by_digest: dict[str, dict[str, Relative]] = defaultdict(dict)
        for member in (member for member in members if member.digest in wanted):
            relative = _relative(member)
            by_digest[member.digest][relative.label] = relative

        def find(parent: Parent, child: Relative) -> Relative:
            """By digest: its name there may be of another adapter here."""
            twins = by_digest.get(parent.digest, {})
            others = (twin for twin in twins.values() if twin != child)
            found = twins.get(parent.reference or "") or next(others, None)
            return found or Relative(f"{parent.reference or ''} {parent.digest[:8]}".strip())

        self._parents: dict[Relative, list[Relative]] = {}
        self._children: dict[Relative, list[Relative]] = defaultdict(list)
        for member in (member for member in members if member.parents):
            child = _relative(member)
            self._parents[child] = list(dict.fromkeys(find(p, child) for p in member.parents))
            for parent in self._parents[child]:
                self._children[parent].append(child)

    def parents(self, version: Version) -> list[Relative]:
        return self._parents.get(_relative(version), [])

    def draw(self, version: Version) -> Drawing | None:
        centre = _relative(version)
        seen = {centre}
        before, after = (_walk(centre, links, seen) for links in (self._parents, self._children))
        columns = [*reversed(before), [centre], *after]
        if len(columns) == 1:
            return None
        tallest = max(map(len, columns))
        nodes = {
            relative: (across * _ACROSS, (2 * down + tallest - len(column)) * _DOWN // 2)
            for across, column in enumerate(columns)
            for down, relative in enumerate(column)
        }
        edges = "".join(
            _edge(nodes[parent], place)
            for child, place in nodes.items()
            for parent in self._parents.get(child, ())
            if parent in nodes and nodes[parent][0] + _ACROSS == place[0]
        )
        size = (len(columns) - 1) * _ACROSS + WIDTH, (tallest - 1) * _DOWN + HEIGHT
        return Drawing(nodes, edges, *size, left_out=len(seen) - len(nodes))


def _walk(
    start: Relative, links: Mapping[Relative, list[Relative]], seen: set[Relative]
) -> list[list[Relative]]:
    """The generations in one direction, nearest first."""
    columns = [[start]]
    for _ in range(_GENERATIONS):
        found = dict.fromkeys(r for one in columns[-1] for r in links.get(one, ()) if r not in seen)
        seen.update(found)
        columns.append(list(found)[:_MOST_IN_A_GENERATION])
    return [column for column in columns[1:] if column]


def _edge(parent: tuple[int, int], child: tuple[int, int]) -> str:
    """A curve from one's right side to the other's left, with an arrow's head."""
    left, right, middle = parent[0] + WIDTH, child[0] - 2, (parent[0] + WIDTH + child[0]) // 2
    start, end = parent[1] + HEIGHT // 2, child[1] + HEIGHT // 2
    return f"M{left} {start}C{middle} {start} {middle - 6} {end} {right} {end}m-5 -4l5 4l-5 4"

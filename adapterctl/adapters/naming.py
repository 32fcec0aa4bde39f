"""Compare dotted names: put them in order, and match those that are one level apart."""

from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches

_DEEPEST = 2  # Wrappers add or drop a level only near the root.


def by_depth(name: str) -> list[str]:
    """A key for sorting, by which layer 2 comes before layer 10."""
    return [part.zfill(9) if part.isdecimal() else part for part in name.split(".")]


def shift(
    strangers: Collection[str], known: Iterable[str], resolve: Callable[[str], object | None]
) -> list[dict[str, str]]:
    """Each distinct way of adding or dropping one leading level that resolves every stranger."""
    paths = [name.split(".") for name in strangers]
    found = {}
    for moved in _shifts(paths, {tuple(name.split(".")[: _DEEPEST + 1]) for name in known}):
        names = [".".join(path) for path in moved]
        if all(resolve(name) is not None for name in names):
            found[tuple(map(resolve, names))] = dict(zip(strangers, names, strict=True))
    return list(found.values())


def _shifts(paths: list[list[str]], roots: set[tuple[str, ...]]) -> Iterator[list[list[str]]]:
    for depth in range(_DEEPEST + 1):
        if any(len(path) <= depth + 1 or path[:depth] != paths[0][:depth] for path in paths):
            return
        dropped = {path[depth] for path in paths}
        # A number is a layer or an expert, never a wrapper.
        if len(dropped) == 1 and not dropped.pop().isdigit():
            yield [path[:depth] + path[depth + 1 :] for path in paths]
        for level in sorted({root[depth] for root in roots if len(root) > depth}):
            if not level.isdigit():
                yield [[*path[:depth], level, *path[depth:]] for path in paths]


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint that names the most similar known name, if there is one."""
    tail = name.split(".")[-3:]
    ranked = sorted(known, key=lambda other: -len(set(tail) & set(other.split("."))))
    close = get_close_matches(name, ranked[:200], n=1)
    return f" The nearest is {close[0]}." if close else ""

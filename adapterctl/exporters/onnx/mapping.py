"""Find the recipe of each weight in an exporter's graph, and prove it against its bytes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np
import onnx_ir as ir

from adapterctl.errors import RefusedError, some
from adapterctl.exporters.onnx import arranging
from adapterctl.exporters.onnx.recipes import TYPES, Array, Part, Recipe, dtype_of

_TELLING = 8  # So many made-up values say which parameter they are from.


def discover(graph: ir.Graph, parameters: Mapping[str, Array]) -> dict[str, Recipe]:
    """Recognise the stand-in's values, for an exporter that renames, splits and fuses them.

    What is not recognised is a constant, such as a table of rotations. So that no weight is taken
    for one, every row of every parameter must turn up exactly once.
    """
    starts = {_opening(values): (name, 0) for name, values in parameters.items()}
    found = {}
    for name, value in graph.initializers.items():
        if recipe := _recognise(_values(value), parameters, starts):
            found[name] = recipe
    seen = Counter[str]()
    for part in (part for recipe in found.values() for part in recipe.parts):
        seen[part.parameter] += part.stop - part.start
    if lost := [name for name, values in parameters.items() if seen[name] != len(values)]:
        raise _cannot_follow(lost)
    return found


def _recognise(
    values: Array, parameters: Mapping[str, Array], starts: dict[bytes, tuple[str, int]]
) -> Recipe | None:
    if values.dtype not in TYPES.values() or not values.ndim:
        return None
    for transposed, shift in product((False, True)[: 1 + (values.ndim == 2)], (0, 1)):
        stacked, parts, at = values.T if transposed else values, [], 0
        while at < len(stacked) and (start := starts.get(_opening(stacked[at:], shift))):
            name, row = start
            count = min(len(parameters[name]) - row, len(stacked) - at)
            parts.append(Part(name, row, row + count))
            starts[_opening(parameters[name][row + count :]) or b"end"] = (name, row + count)
            at += count
        if parts:
            return Recipe(dtype_of(values), stacked.shape, tuple(parts), transposed, shift)
    return None


def _opening(values: Array, shift: int = 0) -> bytes:
    return (values.flat[:_TELLING].astype(np.float32) - shift).tobytes()


def prove(graph: ir.Graph, weights: Mapping[str, Recipe], parameters: Mapping[str, Array]) -> None:
    """Make each weight as an export does, and require the very bytes that the exporter has."""

    def tiles(recipe: Recipe) -> Iterator[Array]:
        return (np.atleast_1d(parameters[p.parameter])[p.start : p.stop] for p in recipe.parts)

    def matches(recipe: Recipe, wanted: Array) -> bool:
        codes, at = wanted.view(f"u{wanted.itemsize}").reshape(*wanted.shape[:1] or (1,), -1), 0
        for chunk in arranging.chunks(recipe, tiles):
            if not np.array_equal(chunk.view(codes.dtype), codes[at : (at := at + len(chunk))]):
                return False
        return at == len(codes)

    wrong = []
    for name, recipe in weights.items():
        wanted = _values(graph.initializers[name])
        is_whole = sum(p.stop - p.start for p in recipe.parts) == (recipe.stacked or (1,))[0]
        if not (is_whole and wanted.shape == recipe.shape and matches(recipe, wanted)):
            wrong.append(name)
    if wrong:
        raise _cannot_follow(wrong)


def _values(initialiser: ir.Value) -> Array:
    assert initialiser.const_value is not None
    return initialiser.const_value.numpy()


def _cannot_follow(names: list[str]) -> RefusedError:
    return RefusedError(
        f"The exporter rearranges {some(names)} in a way that adapterctl can't reproduce.",
        hint="`adapterctl merge` writes a checkpoint that the exporter itself can take.",
    )

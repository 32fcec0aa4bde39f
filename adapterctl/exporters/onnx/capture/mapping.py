"""Find the recipe of each weight in an exporter's graph, and prove it against its bytes."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import product

import numpy as np
import onnx_ir as ir

from adapterctl.checkpoints.tensors import Shape
from adapterctl.errors import RefusedError, some
from adapterctl.exporters.onnx.weights import arranging
from adapterctl.exporters.onnx.weights.recipes import TYPES, Array, Part, Recipe, dtype_of
from adapterctl.parallel import Workers

_TELLING = 8  # So many made-up values say which parameter they are from.


def discover(
    graph: ir.Graph, parameters: Mapping[str, Array], experts: Collection[str] = ()
) -> dict[str, Recipe]:
    """Recognise the stand-in's values, for an exporter that renames, splits and fuses them.

    What is not recognised is a constant, such as a table of rotations. So that no weight is taken
    for one, every row of every parameter must turn up, and as often as its others.
    """
    starts = {_opening(values): (name, 0) for name, values in parameters.items()}
    fused = {_opening(parameters[name]): name for name in experts}
    found = {}
    for name, value in graph.initializers.items():
        values = _values(value)
        recipe = _recognise_experts(values, parameters, fused)
        if recipe := recipe or _recognise(values, parameters, starts):
            found[name] = recipe
    seen = Counter[str]()
    for part in (part for recipe in found.values() for part in recipe.parts):
        seen[part.parameter] += part.stop - part.start
    if lost := [
        name for name, values in parameters.items() if not seen[name] or seen[name] % len(values)
    ]:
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
        if parts and parameters[parts[0].parameter].shape[1:] == stacked.shape[1:]:
            return Recipe(dtype_of(values), stacked.shape, tuple(parts), transposed, shift)
    return None


def _recognise_experts(
    values: Array, parameters: Mapping[str, Array], fused: Mapping[bytes, str]
) -> Recipe | None:
    for transposed in (False, True) if values.ndim == 3 else ():
        turned = values.swapaxes(1, 2) if transposed else values
        if name := fused.get(_opening(turned)):
            interleaved = not np.array_equal(turned, parameters[name])  # `prove` will see.
            return Recipe.of_experts(
                name, turned.shape, dtype_of(values), transposed=transposed, interleaved=interleaved
            )
    return None


def enlarge(graph: ir.Graph, weights: dict[str, Recipe], shapes: Mapping[str, Shape]) -> None:
    """Give the experts their true sizes, once their recipes are proved on the stand-in's."""
    for name, small in weights.items():
        if small.experts:
            parameter = small.parts[0].parameter
            arrangement = {"transposed": small.transposed, "interleaved": small.interleaved}
            weights[name] = Recipe.of_experts(
                parameter, shapes[parameter], small.dtype, **arrangement
            )
            graph.initializers[name].shape = ir.Shape(weights[name].shape)


def _opening(values: Array, shift: int = 0) -> bytes:
    return (values.flat[:_TELLING].astype(np.float32) - shift).tobytes()


def prove(
    graph: ir.Graph,
    weights: Mapping[str, Recipe],
    parameters: Mapping[str, Array],
    workers: Workers,
) -> None:
    """Make each weight as an export does, and require the very bytes that the exporter has."""

    def tiles(recipe: Recipe) -> Iterator[Array]:
        for part in recipe.parts:
            yield parameters[part.parameter].reshape(-1, recipe.columns)[part.start : part.stop]

    def matches(recipe: Recipe, wanted: Array) -> bool:
        height = math.prod(wanted.shape[: 1 + bool(recipe.experts)])
        codes, at = wanted.view(f"u{wanted.itemsize}").reshape(height, -1), 0
        for chunk in arranging.chunks(recipe, tiles):
            if not np.array_equal(chunk.view(codes.dtype), codes[at : (at := at + len(chunk))]):
                return False
        return at == len(codes)

    def holds(name: str) -> bool:
        recipe, wanted = weights[name], _values(graph.initializers[name])
        is_whole = sum(p.stop - p.start for p in recipe.parts) == (recipe.stacked or (1,))[0]
        return is_whole and wanted.shape == recipe.shape and matches(recipe, wanted)

    verdicts = zip(weights, workers.map(holds, weights), strict=True)
    if wrong := [name for name, is_right in verdicts if not is_right]:
        raise _cannot_follow(wrong)


def _values(initialiser: ir.Value) -> Array:
    assert initialiser.const_value is not None
    return initialiser.const_value.numpy()


def _cannot_follow(names: list[str]) -> RefusedError:
    return RefusedError(
        f"The exporter rearranges {some(names)} in a way that adapterctl can't reproduce.",
        hint="`adapterctl merge` writes a checkpoint that the exporter itself can take.",
    )

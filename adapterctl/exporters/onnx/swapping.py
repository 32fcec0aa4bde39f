"""Write an adapter as the inputs that a swappable graph takes."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from adapterctl import hub
from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.documents import digest_of
from adapterctl.errors import InputError
from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.templates import MODEL, Graph, Template
from adapterctl.exporters.onnx.weights import arranging
from adapterctl.exporters.onnx.weights.recipes import TYPES, Array, Recipe
from adapterctl.exporters.onnx.weights.writing import Merger

FOLDER = "adapters"
SEAL = np.zeros(1, np.float32)  # Only its name matters.


def seal_of(fingerprint: str, trained_on: Scheme | None) -> str:
    """The name of an input that the graph does not use, and that each of its adapters fills.

    ONNX Runtime checks an adapter's names and shapes, and nothing else. With this it refuses one
    that was made for other weights, and its error quotes the name.
    """
    return f"made_for_base_{digest_of([fingerprint, str(trained_on)])[:16]}"


def names_for(adapters: Sequence[Adapter]) -> list[str]:
    """A name for each that is safe in a path, and its own even where case is ignored."""
    labels = [adapter.version or _last_name(adapter.label) for adapter in adapters]
    names = [re.sub(r"[^A-Za-z0-9_]+", "-", label).strip("-")[:64] or "adapter" for label in labels]
    uses = Counter(name.lower() for name in names)
    return [
        name if uses[name.lower()] == 1 else f"{name}-{adapter.digest[:12]}"
        for name, adapter in zip(names, adapters, strict=True)
    ]


def _last_name(label: str) -> str:
    if label.startswith(hub.SCHEME):
        return label.partition("@")[0].rpartition("/")[2]
    path = Path(os.path.abspath(label))  # noqa: PTH100  It follows "..", and no link.
    return (path.parent if path.is_file() else path).name


def file_name(name: str, graph: str) -> str:
    """ONNX Runtime refuses a tensor that the graph lacks, so each of a pair has its own file."""
    role = "" if graph == MODEL else "." + graph.removesuffix("_model.onnx")
    return f"{FOLDER}/{name}{role}.onnx_adapter"


def factor_names(weight: str) -> tuple[str, str]:
    return f"{weight}.lora_A", f"{weight}.lora_B"


def replaced(graph: Graph, adapted: Source, base: Source) -> Iterator[str]:
    """The weights that the adapter changes in some way that factors can't: heads, biases, norms."""
    sites = set(graph.sites)
    for name, recipe in graph.weights.items():
        pairs = zip(adapted.pieces(recipe.parts), base.pieces(recipe.parts), strict=True)
        if any(
            step.rows or (step.terms and name not in sites) or not step.source.equals(plain.source)
            for (step, _), (plain, _) in pairs
        ):
            yield name


def write(
    template: Template, adapted: Source, base: Source, seal: str, name: str, folder: Path
) -> list[str]:
    """``template`` is the traced one. Returns the files' names."""
    import onnxruntime

    written = []
    for file, graph in template.graphs.items():
        wholes = replaced(graph, adapted, base)
        tensors = {n: arranging.whole(graph.weights[n], Merger(adapted)) for n in wholes}
        tensors[seal] = SEAL
        for site in (site for site in graph.sites if site not in tensors):
            tensors |= zip(factor_names(site), _factors(graph.weights[site], adapted), strict=False)
        if not all(np.isfinite(values).all() for values in tensors.values()):
            raise InputError(f"The factors of {name} overflow.", hint="Pass --dtype float32.")
        (path := folder / file_name(name, file)).parent.mkdir(exist_ok=True)
        adapter = onnxruntime.AdapterFormat()
        adapter.set_parameters(
            {n: onnxruntime.OrtValue.ortvalue_from_numpy(t) for n, t in tensors.items()}
        )
        adapter.export_adapter(str(path))
        written.append(file_name(name, file))
    return written


def _factors(recipe: Recipe, adapted: Source) -> list[Array]:
    """A (in, rank) and B (rank, out) with the scales in B; or nothing, for a weight left alone.

    Where the weight is several modules fused, each has its own ranks, and zeros elsewhere.
    """
    ups, downs, scales, at = [], [], [], 0
    for step, rows in adapted.pieces(recipe.parts):
        for term in step.terms:
            start, stop = max(rows.start, term.row), min(rows.stop, term.row + len(term.up))
            if start < stop:
                up = np.zeros((recipe.stacked[0], len(term.down)), np.float32)
                first = at + start - rows.start
                up[first : first + stop - start] = term.up[start - term.row : stop - term.row]
                down = np.zeros((len(term.down), recipe.columns), np.float32)
                down[:, term.column : term.column + term.down.shape[1]] = term.down
                ups.append(up)
                downs.append(down)
                scales += [term.scale * term.weight] * len(down)
        at += len(rows)
    if not scales:
        return []
    left, right = np.hstack(ups), np.vstack(downs)
    left, right = (right.T, left.T) if recipe.transposed else (left, right)
    right = right * np.array(scales, np.float32)[:, None]
    with np.errstate(over="ignore"):
        return [np.ascontiguousarray(factor, TYPES[recipe.dtype]) for factor in (left, right)]

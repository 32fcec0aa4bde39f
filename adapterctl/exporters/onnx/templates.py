"""Graphs without their weights, and the cache that keeps them."""

import contextlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cache as once
from importlib import metadata
from pathlib import Path

from adapterctl import cache
from adapterctl.documents import Json, digest_of_file
from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.weights.recipes import Recipe
from adapterctl.parallel import Workers

MODEL, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model.onnx"
WITH_PAST = "decoder_with_past_model.onnx"

CACHE_BYTES = 1 << 30

_KIND = "graphs"
_LIBRARIES = (
    *("onnx", "onnx-ir", "onnxscript", "torch", "transformers"),
    *("onnxruntime-genai", "onnxruntime-genai-cuda", "onnxruntime-genai-directml"),
)
_NOT_IN_A_GRAPH = (
    *("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"),
    *("id2label", "label2id"),  # The head's shape counts the labels.
)


@dataclass(frozen=True, slots=True)
class Graph:
    model: bytes  # Its weights refer to the data file.
    weights: dict[str, Recipe]  # By the initialiser's name.
    sites: list[str] = field(default_factory=list)  # The weights that LoRA factors can go beside.


@dataclass(frozen=True, slots=True)
class Template:
    exporter: str
    graphs: dict[str, Graph]  # By file name.
    genai: Json | None = None  # The part of genai_config.json that the graph decides.

    @property
    def recipes(self) -> list[Recipe]:
        return [recipe for graph in self.graphs.values() for recipe in graph.weights.values()]


@dataclass(frozen=True, slots=True)
class Edits:
    """What turns a traced graph into the one that is published."""

    ties: dict[str, str]
    bits: int | None = None
    seal: str | None = None  # Only a swappable graph has one. See `swapping.seal_of`.
    inputs: list[str] = field(default_factory=list)  # Weights that an adapter file may replace.


def traced(
    source: Source, dtype: str, workers: Workers, announce: Callable[[str], None]
) -> tuple[Template, bool]:
    """The model's graphs, and whether the cache had them."""

    def trace() -> Template:
        announce(f"Tracing {source.architecture}. This is done once, and can take a minute.")
        from adapterctl.exporters.onnx.capture import capturing

        return capturing.capture(source, dtype, workers)

    return _cached(_key(source, dtype), trace)


def edited(template: Template, source: Source, dtype: str, edits: Edits) -> Template:
    """Cached too, because importing onnx-ir takes longer than writing a small model."""

    def edit() -> Template:
        from adapterctl.exporters.onnx import editing

        return replace(template, graphs=editing.apply(template.graphs, edits))

    return _cached([_key(source, dtype), asdict(edits)], edit)[0]


def key_of_model(architecture: str, config: Json) -> list[object]:
    settings = {k: v for k, v in sorted(config.items()) if k not in _NOT_IN_A_GRAPH}
    return [_software(), architecture, settings]


def _key(source: Source, dtype: str) -> list[object]:
    model = key_of_model(source.architecture, source.config)
    return [*model, source.shapes, source.image_size, dtype]


@once
def _software() -> list[str]:
    found = (library for name in _LIBRARIES for library in metadata.distributions(name=name))
    own = sorted(Path(__file__).parent.rglob("*.py"))
    return [*(library.version for library in found), *map(digest_of_file, own)]


def _cached(key: object, make: Callable[[], Template]) -> tuple[Template, bool]:
    if (known := cache.get(_KIND, key)) and (template := _restore(known)):
        return template, True
    known = asdict(template := make())
    for graph in known["graphs"].values():
        graph["model"] = cache.put_bytes(_KIND, graph["model"])
    cache.put(_KIND, key, known)
    _evict()
    return template, False


def _evict() -> None:
    """Remove the oldest files, down to `CACHE_BYTES`. An entry that loses one is made again."""
    with contextlib.suppress(OSError):  # Another export may be removing them too.
        files = [(path.stat(), path) for path in cache.folder(_KIND).iterdir()]
        total = 0
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            if (total := total + stat.st_size) > CACHE_BYTES:
                path.unlink()


def _restore(known: Json) -> Template | None:
    graphs = {}
    for name, graph in known["graphs"].items():
        if (model := cache.get_bytes(_KIND, graph["model"])) is None:
            return None
        weights = {key: Recipe.restore(recipe) for key, recipe in graph["weights"].items()}
        graphs[name] = Graph(model, weights, graph["sites"])
    return Template(known["exporter"], graphs, known["genai"])

"""A base as training saw it: a checkpoint whose quantised weights read as their decoded values."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace

from adapterctl.checkpoints import bitsandbytes as bnb
from adapterctl.checkpoints import files, headers, sharding
from adapterctl.checkpoints.bitsandbytes import Packed, Scheme
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Layout
from adapterctl.checkpoints.tensors import FLOAT_NAMES, Tensor
from adapterctl.documents import digest_of, render
from adapterctl.errors import InputError
from adapterctl.merging.quantised import decoding, encoding

_last = threading.local()


@dataclass(frozen=True, slots=True)
class Grid:
    """A weight's quantised form, which may have to be worked out."""

    like: Packed  # The stored matrix, or an outline.
    get: Callable[[], Packed]
    transposed: bool  # The module's own weight is (in, out).

    def decoded(self) -> Tensor:
        matrix = decoding.decoded(self.get, self.like.shape, self.like.dtype)
        return decoding.transposed(matrix) if self.transposed else matrix


def stored_grids(packed: Mapping[str, Packed], layout: Layout | None) -> dict[str, Grid]:
    """By the weights' names."""

    def grid(name: str, matrix: Packed) -> Grid:
        return Grid(matrix, lambda: matrix, layout is not None and layout.is_conv1d(name))

    return {
        f"{module}.weight": grid(f"{module}.weight", matrix) for module, matrix in packed.items()
    }


def quantisable(base: Checkpoint, layout: Layout) -> list[str]:
    """The stored weights that transformers would quantise on loading."""
    if layout.architecture is None:
        raise InputError(
            f"Only the model's class can say which weights of {base.label} get quantised.",
            hint="Give the quantised model as --base, or pass --trust-remote-code.",
        )
    places = {name: place for name, place in layout.places.items() if name in base.tensors}
    names = [name for name, place in places.items() if layout.parameters[place.parameter].quantised]
    for name in names:
        if not places[name].is_whole or base.tensors[name].dtype not in FLOAT_NAMES:
            raise InputError(f"{name} is not stored as the one float matrix that gets quantised.")
    return names


def computed_grid(name: str, weight: Tensor, scheme: Scheme, transposed: bool) -> Grid:
    matrix = decoding.transposed(weight) if transposed else weight

    def get() -> Packed:
        # A job reads its weight more than once, so each thread keeps its last result.
        if getattr(_last, "source", None) is not get:
            _last.source = _last.packed = None
            _last.packed, _last.source = encoding.quantise(name, matrix, scheme), get
        packed: Packed = _last.packed
        return packed

    return Grid(Packed.outline(scheme, matrix.shape, matrix.dtype), get, transposed)


def view(base: Checkpoint, grids: Mapping[str, Grid]) -> Checkpoint:
    parts = {
        name.removesuffix(bnb.CODES) + part
        for name, grid in grids.items()
        for part in grid.like.parts.keys() - {bnb.CODES}
    }
    tensors = {
        n: grids[n].decoded() if n in grids else t
        for n, t in base.tensors.items()
        if n not in parts
    }
    formats = [(name, str(grid.like.scheme), grid.transposed) for name, grid in grids.items()]
    tag = digest_of([formats, [astuple(shard.stamp) for shard in base.shards.values()]])
    division = sharding.like(base, tensors)
    shards = {}
    for (name, raw), shard in zip(division.headers.items(), base.shards.values(), strict=True):
        header = headers.parse(raw, shard.path)
        shards[name] = replace(
            shard, tensors={n: tensors[n] for n in header.tensors}, header=header, view=tag
        )
    config = {key: value for key, value in base.config.items() if key != bnb.CONFIG_KEY}
    return replace(
        base,
        config=config,
        shards=shards,
        index=next(iter(division.index), None),
        others=[name for name in base.others if not name.startswith(f"{files.RECORDS}/")],
        edited=division.index | ({files.CONFIG: render(config)} if config != base.config else {}),
    )

"""Make one quantised output weight: merge in float32, then choose its codes."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace

import numpy as np

from adapterctl.checkpoints import bitsandbytes as bnb
from adapterctl.checkpoints.bitsandbytes import Packed
from adapterctl.checkpoints.tensors import Bytes, Float32Array, Tensor
from adapterctl.merging import gains, stream
from adapterctl.merging.kernels.native import kernel
from adapterctl.merging.quantised import decoding, encoding
from adapterctl.merging.quantised.views import Grid
from adapterctl.merging.rounding import Retention
from adapterctl.merging.steps import Step
from adapterctl.merging.tiles import Tile

_LEAST_KEPT_ON_OLD_SCALES = 0.95


@dataclass(frozen=True, slots=True)
class PackedStep:
    step: Step  # Its float merge, as (out, in).
    like: Packed  # The output's parts.
    grid: Grid | None  # The weight before the merge, when that is in the output's format.
    fresh_scales: bool

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def parts(self) -> dict[str, Tensor]:
        return named(self.name, self.like)

    @property
    def base_parts(self) -> dict[str, Tensor]:
        """Where the base is stored in the output's format: its own parts, in the same order."""
        stored = self.step.base_name and not self.like.is_outline
        return named(self.step.base_name or "", self.like) if stored else {}


def named(name: str, packed: Packed) -> dict[str, Tensor]:
    return {name.removesuffix(bnb.CODES) + part: tensor for part, tensor in packed.parts.items()}


def run(job: PackedStep, seed: int | None) -> tuple[Packed | None, Retention]:
    """The matrix, which is None when the merged values are not finite."""
    if job.grid and not job.step.is_updated:
        return job.grid.get(), Retention()
    step = gains.resolve(replace(job.step, dtype="F32"))
    rows = range(job.like.shape[0])
    if job.grid and seed is not None and not job.fresh_scales:
        # On its old scales a weight either stays or moves a level, which adds the least noise.
        packed, retention = _on_old_scales(job.grid, step, seed, rows)
        # But a block's largest weight can't move outwards, and a large update needs it to.
        if retention.is_finite and (retention.kept or 1) >= _LEAST_KEPT_ON_OLD_SCALES:
            return packed, retention
    ideals = ((tile.first, tile.count, ideal) for tile, _, ideal in _tiles(step, rows))
    scales = encoding.largest(job.like, ideals, "F32")
    if not np.isfinite(scales).all():
        return None, Retention()
    scaled = encoding.with_scales(job.like, scales)
    # bitsandbytes picks the nearest code before it quantises the scales; that would be a bias.
    return _encode(scaled, step, scales if seed is None else decoding.scales_of(scaled), seed, rows)


def sample(job: PackedStep) -> Retention:
    """An estimate of what the nearest codes keep."""
    if job.grid is None:  # Original weights lie anywhere between levels, so none snaps back.
        return Retention()
    rows, factor = stream.sample_rows(job.like.shape[0])
    step = gains.resolve(replace(job.step, dtype="F32"))
    retention = _on_old_scales(job.grid, step, None, rows)[1]
    return retention * factor if retention.is_finite else Retention()


def _on_old_scales(
    grid: Grid, step: Step, seed: int | None, rows: range
) -> tuple[Packed, Retention]:
    before = grid.get()
    # Exactly on its level: rounded to 16 bits, a weight would seem already to have moved.
    exact = replace(step, source=decoding.decoded(grid.get, before.shape, "F32"))
    return _encode(before, exact, decoding.scales_of(before), seed, rows)


def _tiles(step: Step, rows: range) -> Iterator[tuple[Tile, Bytes, Bytes]]:
    return (found[:3] for found in stream.merged_tiles(step, None, rows))


def _encode(
    scaled: Packed, step: Step, scales: Float32Array, seed: int | None, rows: range
) -> tuple[Packed, Retention]:
    encoder = encoding.Encoder(scaled, scales, seed)
    stored_scales, dtype = decoding.scales_of(scaled), scaled.dtype
    compare = kernel("blocks.compare", step.source.dtype, dtype)
    sums = np.array(astuple(Retention()))
    with Tensor("U8", encoder.codes.shape, encoder.codes).reader() as read:
        for tile, base, ideal in _tiles(step, rows):
            encoder.add((tile.first, tile.count, ideal), "F32")
            if step.is_updated:
                decoded = tile.buffer("decoded", dtype)
                decoding.decode(scaled, read, stored_scales, dtype, decoded, tile.first)
                compare(base, ideal, decoded, tile.count, sums)
    return encoder.result(), Retention(*sums.tolist())

"""What an adapter does to one weight, with PEFT's settings already resolved."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from adapterctl.adapters.patterns import Patterns
from adapterctl.checkpoints.tensors import Float32Array, Tensor


@dataclass(frozen=True)
class Scaling:
    """LoRA's rank and alpha, which may differ by module."""

    rank: int
    alpha: float
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    stabilised: bool = False  # rsLoRA

    @cached_property
    def _ranks(self) -> Patterns:
        return Patterns(self.rank_pattern)

    @cached_property
    def _alphas(self) -> Patterns:
        return Patterns(self.alpha_pattern)

    def rank_of(self, module: str) -> int:
        return int(self._ranks.get(module, self.rank))

    def alpha_of(self, module: str) -> float:
        return self._alphas.get(module, self.alpha)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return self.alpha_of(module) / (math.sqrt(rank) if self.stabilised else rank)


@dataclass(frozen=True, slots=True)
class LowRank:
    """The update ``scale * up @ down``. With a ``magnitude`` it is DoRA."""

    down: Float32Array  # (rank, in); a convolution's kernel is flattened into `in`
    up: Float32Array  # (out, rank)
    scale: float  # rsLoRA and per-module patterns are resolved by the reader
    alpha: float | None = None  # For display only.
    magnitude: Float32Array | None = None  # (out,): the norm that each output's weights end with
    on_embedding: bool = False
    keys: tuple[str, str] | None = None  # The adapter's tensors that `down` and `up` are, if any.

    @property
    def rank(self) -> int:
        return len(self.down)

    def folded(self, rank: int) -> "LowRank":
        """The same update with a scale of 1, padded with zeros to ``rank``."""
        down, up = self.down, self.up * np.float32(self.scale)
        if more := rank - self.rank:
            down, up = np.pad(down, ((0, more), (0, 0))), np.pad(up, ((0, 0), (0, more)))
        return replace(self, down=down, up=up, scale=1.0, alpha=rank, keys=None)

    def norm(self) -> float:
        """The Frobenius norm of the update, from the factors' small Gram matrices."""
        up, down = self.up.astype(np.float64), self.down.astype(np.float64)
        return abs(self.scale) * math.sqrt(max(float(np.sum((up.T @ up) * (down @ down.T))), 0))


@dataclass(frozen=True, slots=True)
class OnParameter:
    """LoRA on a bare parameter. Its key names only the module, so the base must say which one."""

    down: Float32Array  # (experts * rank, in)
    up: Float32Array  # (out, rank * experts)
    module: str
    depth: int  # PEFT nests a wrapper per parameter; the module's last one is at depth 0.
    scaling: Scaling


@dataclass(frozen=True, slots=True)
class Gain:
    """Multiply each output, or each input, by its own factor: IA3."""

    factors: Float32Array
    side: Literal["out", "in"]


@dataclass(frozen=True, slots=True)
class Shift:
    """Add ``scale * values`` to a bias."""

    values: Float32Array
    scale: float


@dataclass(frozen=True, slots=True)
class Rows:
    """New values for some rows of an embedding: trainable tokens."""

    indices: tuple[int, ...]
    values: Float32Array  # (len(indices), width)


@dataclass(frozen=True, slots=True)
class Replacement:
    """A whole tensor that takes the base's place, before any other update applies."""

    tensor: Tensor
    own_copy: bool  # From modules_to_save, so that weights tied to it do not change with it.


@dataclass(frozen=True, slots=True)
class ThroughPeft:
    """A method whose arithmetic is left to PEFT's own layer."""

    keys: tuple[str, ...]


Update = LowRank | OnParameter | Gain | Shift | Rows | Replacement | ThroughPeft


@dataclass(frozen=True, slots=True)
class Entry:
    target: str  # The parameter, as the model named it in training.
    update: Update

    @property
    def module(self) -> str:
        return self.target.rpartition(".")[0]

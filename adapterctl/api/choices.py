"""The options that find a base and take it as it was trained. They mean what they do in `merge`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, TypedDict

from adapterctl.checkpoints.bitsandbytes import Kind
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.merging.quantised.route import Quantisation


class ModelOptions(TypedDict, total=False):
    """As a verb's keyword arguments."""

    base: Location | None
    trained_on: Kind | Literal["none"] | None
    block_size: int | None
    double_quant: bool | None
    initial_adapter: Location | None
    ignore_fields: Collection[str]
    allow_base_mismatch: bool


@dataclass(frozen=True, kw_only=True)
class ModelChoices:
    """With their defaults."""

    base: Location | None = None
    trained_on: Kind | Literal["none"] | None = None
    block_size: int | None = None
    double_quant: bool | None = None
    initial_adapter: Location | None = None
    ignore_fields: Collection[str] = ()
    allow_base_mismatch: bool = False

    @property
    def flags(self) -> Quantisation:
        return Quantisation(None, False, self.trained_on, None, self.block_size, self.double_quant)

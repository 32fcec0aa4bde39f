"""Decide which weights an adapter is merged into, and in what form they are written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints import bitsandbytes as bnb
from adapterctl.checkpoints.bitsandbytes import Kind, Packed, Scheme
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.errors import InputError, UsageError, some


@dataclass(frozen=True, slots=True)
class Quantisation:
    """The user's flags. None leaves a choice to the facts."""

    dequantize: bool | None = None
    requantize: bool = False
    trained_on: Kind | Literal["none"] | None = None
    quant_type: Kind | None = None
    block_size: int | None = None
    double_quant: bool | None = None

    @classmethod
    def trained_in(cls, scheme: Scheme) -> "Quantisation":
        return cls(trained_on=scheme.kind, block_size=scheme.block_size, double_quant=scheme.double)

    def applied_to(self, scheme: Scheme, kind: Kind | None) -> Scheme:
        scheme = Scheme() if scheme.kind == "int8" and kind not in (None, "int8") else scheme
        changes = {"kind": kind, "block_size": self.block_size, "double": self.double_quant}
        return replace(scheme, **{k: v for k, v in changes.items() if v is not None})  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class Route:
    packed: dict[str, Packed]  # The base's quantised weights, by module.
    trained_on: Scheme | None  # Of the weights that the adapter is merged into.
    output: Scheme | None
    note: str

    @property
    def quantises_base(self) -> bool:
        return self.trained_on is not None and not self.packed


def choose(base: Checkpoint, adapters: Sequence[Adapter], flags: Quantisation) -> Route:
    if method := bnb.foreign_method(base.config):
        raise InputError(
            f"{base.label} is quantised ({method}), in a format that adapterctl does not read.",
            hint="Nothing can be added to packed weights. Give its 16-bit original as --base.",
        )
    if packed := bnb.packed_weights(base):
        return _from_quantised(base, packed, flags)
    scheme, note = _training(adapters, flags)
    if flags.dequantize is False:
        scheme, note = None, "Merged into the original weights, as asked."
    output = flags.applied_to(scheme or Scheme(), flags.quant_type) if flags.requantize else None
    formatted = (flags.quant_type, flags.block_size, flags.double_quant) != (None, None, None)
    if formatted and not (scheme or output):
        raise UsageError("The quantisation's format goes with --dequantize or --requantize.")
    return Route({}, scheme, output, note)


def _from_quantised(base: Checkpoint, packed: dict[str, Packed], flags: Quantisation) -> Route:
    scheme = next(iter(packed.values())).scheme
    if flags.dequantize is False or flags.trained_on not in (None, scheme.kind):
        raise InputError(
            f"{base.label} is stored in {scheme}, so those are the only weights that it has.",
            hint="Give its 16-bit original as --base.",
        )
    wanted = flags.applied_to(scheme, flags.quant_type)
    if wanted != scheme and not flags.requantize:
        raise UsageError(f"{base.label} is {scheme}. Another format needs --requantize.")
    note = f"Merged into the decoded weights of the {scheme} base."
    return Route(packed, scheme, wanted if flags.requantize else None, note)


def _training(adapters: Sequence[Adapter], flags: Quantisation) -> tuple[Scheme | None, str]:
    """What a 16-bit base was quantised to in training, and how that is known."""
    if flags.trained_on == "none":
        if flags.dequantize:
            raise UsageError("--dequantize contradicts --trained-on none.")
        return None, ""
    known = {adapter.training.scheme: adapter.training for adapter in adapters if adapter.training}
    told = flags.trained_on is not None or flags.dequantize is False
    if len(known) > 1 and not told:
        raise InputError(
            f"The adapters' bases differed: {some(str(s or '16-bit') for s in known)}.",
            hint="Choose one with --trained-on.",
        )
    training = next(iter(known.values()), None)
    found = training.scheme if training else None
    if training and found and training.skips and not told:
        raise InputError(
            f"Training left some modules unquantised, says {training.source}.",
            hint="Give the quantised model as --base, or pass --trained-on or --no-dequantize.",
        )
    if not (found or flags.trained_on or flags.dequantize or (flags.requantize and not training)):
        assumed = "Assumed that it was trained on these weights. For QLoRA, pass --trained-on nf4."
        return None, "" if training else assumed
    scheme = flags.applied_to(
        found or Scheme(),
        flags.trained_on or (None if found and flags.requantize else flags.quant_type),
    )
    if training and scheme == found:
        why = f"as in training, says {training.source}"
    else:
        why = "as asked" if flags.trained_on or flags.dequantize else "assuming that training did"
    return scheme, f"Quantised the base to {scheme} and decoded it first, {why}."

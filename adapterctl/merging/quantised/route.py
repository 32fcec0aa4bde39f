"""Decide which weights an adapter is merged into, and in what form they are written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.provenance import Training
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
    fresh_scales: bool = False

    @classmethod
    def trained_in(cls, scheme: Scheme | None) -> "Quantisation":
        if scheme is None:
            return cls(trained_on="none")
        if scheme.kind == "int8":
            return cls(trained_on="int8")
        return cls(trained_on=scheme.kind, block_size=scheme.block_size, double_quant=scheme.double)

    @property
    def has_format(self) -> bool:
        return (self.quant_type, self.block_size, self.double_quant) != (None, None, None)

    def applied_to(self, scheme: Scheme, kind: Kind | None) -> Scheme:
        kind = kind or scheme.kind
        if kind == "int8":
            if self.block_size is not None or self.double_quant:
                raise UsageError("int8 has a scale for each row, so it takes no 4-bit settings.")
            return Scheme(kind)
        scheme = Scheme() if scheme.kind == "int8" else scheme
        block_size = scheme.block_size if self.block_size is None else self.block_size
        return Scheme(
            kind, block_size, scheme.double if self.double_quant is None else self.double_quant
        )


@dataclass(frozen=True, slots=True)
class Route:
    packed: dict[str, Packed]  # The base's quantised weights, by module.
    trained_on: Scheme | None  # Of the weights that the adapter is merged into.
    output: Scheme | None
    note: str
    fresh_scales: bool = False  # Even where the base's own scales would do.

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
        return _from_quantised(base, packed, adapters, flags)
    scheme, note = _training(adapters, flags)
    if flags.requantize:
        output = flags.applied_to(scheme or Scheme(), flags.quant_type)
        return Route({}, scheme, output, note, flags.fresh_scales)
    if flags.has_format and scheme is None:
        raise UsageError("The quantisation's format goes with --dequantize or --requantize.")
    if scheme and flags.quant_type not in (None, scheme.kind):
        raise UsageError("--quant-type differs from --trained-on, so it needs --requantize.")
    return Route({}, scheme, None, note)


def _from_quantised(
    base: Checkpoint, packed: dict[str, Packed], adapters: Sequence[Adapter], flags: Quantisation
) -> Route:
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
    for found in (adapter.training for adapter in adapters if adapter.training):
        if not found.doubt and (found.scheme is None or found.scheme.kind != scheme.kind):
            note += f" Training used {found.scheme or '16-bit weights'}, says {found.source}."
    return Route(packed, scheme, wanted if flags.requantize else None, note, flags.fresh_scales)


def _training(adapters: Sequence[Adapter], flags: Quantisation) -> tuple[Scheme | None, str]:
    """What a 16-bit base was quantised to in training, and what there is to say of that."""
    if flags.trained_on == "none" and flags.dequantize:
        raise UsageError("With --trained-on none there is nothing to dequantise.")
    if flags.trained_on == "none" or flags.dequantize is False:
        return None, "Merged into the original weights, as asked."
    record = _record(adapters, strict=flags.trained_on is None)
    recorded = record.scheme if record else None
    if (
        record
        and recorded
        and flags.trained_on is None
        and (flags.requantize or not flags.has_format)
    ):
        scheme, why = recorded, f"as in training, says {record.source}"
    elif recorded or flags.trained_on or flags.dequantize:
        scheme = flags.applied_to(recorded or Scheme(), flags.trained_on or flags.quant_type)
        why = "as asked"
    elif record:
        return None, ""
    elif flags.requantize:
        scheme = flags.applied_to(Scheme(), flags.quant_type)
        why = "assuming that training did. If not, pass --trained-on"
    else:
        return (
            None,
            "Assumed that it was trained on these weights. For QLoRA, pass --trained-on nf4.",
        )
    return scheme, f"Quantised the base to {scheme} and decoded it first, {why}."


def _record(adapters: Sequence[Adapter], strict: bool) -> Training | None:
    """``strict`` refuses records that can't be followed."""
    for adapter in adapters:
        if strict and adapter.training:
            adapter.training.require_certain(adapter.label)
    known = {adapter.training.scheme: adapter.training for adapter in adapters if adapter.training}
    if strict and len(known) > 1:
        raise InputError(
            f"The adapters' bases differed: {some(str(s or '16-bit') for s in known)}.",
            hint="Choose one with --trained-on.",
        )
    record = next(iter(known.values()), None)
    if strict and record and record.skips:
        raise InputError(
            f"Training left some modules unquantised, says {record.source}.",
            hint="Give the quantised model as --base, or pass --trained-on or --no-dequantize.",
        )
    return record

"""How bitsandbytes stores a quantised weight: its codes, its scales and a note of their layout."""

import json
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.tensors import FLOAT_NAMES, FLOATS_BY_NAME, Shape, Tensor
from adapterctl.documents import Json, parse_object
from adapterctl.errors import AdapterctlError, InputError, UsageError, size

Kind = Literal["nf4", "fp4", "int8"]

KINDS: tuple[Kind, ...] = ("nf4", "fp4", "int8")
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
NESTED_BLOCK_SIZE = 256
CONFIG_KEY = "quantization_config"

# Each part's name after its module's.
CODES, SCALES, LEVELS = "weight", "weight.absmax", "weight.quant_map"
NESTED_SCALES, NESTED_LEVELS = "weight.nested_absmax", "weight.nested_quant_map"
STATE = "weight.quant_state.bitsandbytes__"
ROW_SCALES, ROW_FORMAT = "SCB", "weight_format"

MAX_STATE_BYTES = 100_000
_STATE_BYTES = 256  # Our notes are padded to this, so that a header can be written before them.


@dataclass(frozen=True, slots=True)
class Scheme:
    kind: Kind = "nf4"
    block_size: int = 64  # int8 has a scale for each row, and ignores these two.
    double: bool = True  # The scales are quantised too.

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UsageError(f"The quantisation must be nf4, fp4 or int8, not {self.kind!r}.")
        if self.double not in (True, False):
            raise UsageError(f"Double quantisation must be true or false, not {self.double!r}.")
        if self.block_size not in BLOCK_SIZES or isinstance(self.block_size, float):
            raise UsageError(f"The block size must be one of {BLOCK_SIZES}, not {self.block_size}.")
        if self.kind == "int8":
            object.__setattr__(self, "block_size", 64)
            object.__setattr__(self, "double", False)

    def __str__(self) -> str:
        if self.kind == "int8":
            return "int8"
        scales = "double" if self.double else "single"
        return f"{self.kind.upper()} (block {self.block_size}, {scales})"

    def as_config(self, dtype: str) -> Json:
        """What transformers' BitsAndBytesConfig takes."""
        if self.kind == "int8":
            return {"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": self.kind,
            "bnb_4bit_use_double_quant": self.double,
            "bnb_4bit_compute_dtype": FLOAT_NAMES[dtype],
            "bnb_4bit_quant_storage": "uint8",
        }


@dataclass(frozen=True, slots=True, eq=False)
class Packed:
    """One quantised matrix. It is (out, in), even where the module's own weight is (in, out)."""

    scheme: Scheme
    shape: Shape
    dtype: str  # What it decodes to.
    parts: dict[str, Tensor]
    offset: float = 0.0  # Added to nested scales.
    is_outline: bool = False

    @property
    def block(self) -> int:
        return self.shape[1] if self.scheme.kind == "int8" else self.scheme.block_size

    @property
    def blocks(self) -> int:
        return -(-math.prod(self.shape) // self.block)

    @classmethod
    def outline(cls, scheme: Scheme, shape: Shape, dtype: str) -> "Packed":
        """A matrix with each part's type and shape, and no bytes yet."""
        packed = cls(scheme, shape, dtype, {}, is_outline=True)
        found: dict[str, tuple[str, Shape]]
        if scheme.kind == "int8":
            found = {CODES: ("I8", shape), ROW_SCALES: ("F32", shape[:1]), ROW_FORMAT: ("U8", ())}
        else:
            found = {
                CODES: ("U8", ((math.prod(shape) + 1) // 2, 1)),
                SCALES: ("U8" if scheme.double else "F32", (packed.blocks,)),
                LEVELS: ("F32", (16,)),
                STATE + scheme.kind: ("U8", (_STATE_BYTES,)),
            }
        if scheme.double:
            found[NESTED_SCALES] = ("F32", (-(-packed.blocks // NESTED_BLOCK_SIZE),))
            found[NESTED_LEVELS] = ("F32", (256,))
        packed.parts.update({part: Tensor(*f, np.empty(0, np.uint8)) for part, f in found.items()})
        return packed

    def state(self) -> bytes:
        state: Json = {"quant_type": self.scheme.kind, "blocksize": self.scheme.block_size}
        state |= {"dtype": FLOAT_NAMES[self.dtype], "shape": self.shape}
        if self.scheme.double:
            state |= {"nested_blocksize": NESTED_BLOCK_SIZE, "nested_dtype": "float32"}
            state |= {"nested_offset": self.offset}
        return json.dumps(state).encode().ljust(_STATE_BYTES)


def foreign_method(config: Json) -> str | None:
    """The name of a quantisation that the config declares and that is not bitsandbytes'."""
    for section in (config, config.get("text_config") or {}):
        for key in (CONFIG_KEY, "quantization"):  # transformers', and mlx-lm's
            found = section.get(key)
            if isinstance(found, dict) and not {"load_in_4bit", "load_in_8bit"} & found.keys():
                method = str(found.get("quant_method", "mlx"))
                return None if method == "bitsandbytes" else method
    return None


def packed_weights(checkpoint: Checkpoint) -> dict[str, Packed]:
    """The quantised weights, by their modules' names."""
    tensors = checkpoint.tensors
    found, problems = {}, []
    for name in tensors:
        module, marker, _ = name.partition(f".{STATE}")
        try:
            if marker:
                found[module] = _four_bit(module, tensors, tensors[name])
            elif name.endswith(f".{ROW_SCALES}"):
                module = name.removesuffix(f".{ROW_SCALES}")
                found[module] = _eight_bit(module, tensors, checkpoint.dtype)
        except (ValueError, AdapterctlError) as fault:
            problems.append(f"{module}: {str(fault).rstrip('.')}.")
    if problems:
        raise InputError(f"{checkpoint.label} has damaged bitsandbytes weights.", problems)
    return found


def _four_bit(module: str, tensors: dict[str, Tensor], note: Tensor) -> Packed:
    if note.nbytes > MAX_STATE_BYTES:
        raise ValueError(f"its state is {size(note.nbytes)}; the limit is {size(MAX_STATE_BYTES)}")
    state = parse_object(note.bytes().tobytes(), "its state")
    match state:
        case {
            "quant_type": ("nf4" | "fp4") as kind,
            "blocksize": int(block_size),
            "dtype": str(dtype),
            "shape": [int(rows), int(columns)],
        } if dtype in FLOATS_BY_NAME and rows > 0 and columns > 0:
            scheme = Scheme(kind, block_size, "nested_offset" in state)
        case _:
            raise ValueError("its state does not describe a 4-bit matrix")
    offset = state.get("nested_offset", 0.0)
    finite = isinstance(offset, float) and math.isfinite(offset)
    nesting = (state.get("nested_blocksize"), state.get("nested_dtype"), finite)
    if scheme.double and nesting != (NESTED_BLOCK_SIZE, "float32", True):
        raise ValueError("its scales are not nested as bitsandbytes nests them")
    return _filled(
        module, tensors, Packed.outline(scheme, (rows, columns), FLOATS_BY_NAME[dtype]), offset
    )


def _eight_bit(module: str, tensors: dict[str, Tensor], dtype: str) -> Packed:
    codes, order = tensors.get(f"{module}.{CODES}"), tensors.get(f"{module}.{ROW_FORMAT}")
    if codes is None or codes.dtype != "I8" or len(codes.shape) != 2 or not codes.nbytes:
        raise ValueError("it has row scales but no int8 matrix")
    if order is not None and order.bytes().any():
        raise ValueError("it is in a GPU's tile order; load it and save it again")
    return _filled(module, tensors, Packed.outline(Scheme("int8"), codes.shape, dtype), 0.0)


def _filled(module: str, tensors: dict[str, Tensor], outline: Packed, offset: float) -> Packed:
    parts = {p: tensors[f"{module}.{p}"] for p in outline.parts if f"{module}.{p}" in tensors}
    for part, wanted in outline.parts.items():
        found = parts.get(part)
        if part == ROW_FORMAT or (found and part.startswith(STATE)):
            continue
        if found is None:
            raise ValueError(f"{part} is missing")
        # The codes may be labelled as any type, and padded to a whole element of it.
        fits = 0 <= found.nbytes - wanted.nbytes < 8 if part == CODES else False
        if not fits and (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            raise ValueError(
                f"{part} is {found.dtype} {list(found.shape)}, not {wanted.dtype} "
                f"{list(wanted.shape)}. A model that has run on a CPU may have been repacked; "
                "save it before its first forward pass"
            )
    return Packed(outline.scheme, outline.shape, outline.dtype, parts, offset)

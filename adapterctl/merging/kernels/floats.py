"""Each float format's codes: to float32, and back with one rounding.

A *code* is a value's bits as an unsigned integer. numba widens integers at each step; the casts
narrow them again, which keeps the loops in 32-bit vector lanes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy import float32 as f32
from numpy import uint32 as u32

from adapterctl.merging.kernels.intrinsics import from_half, helper, to_half
from adapterctl.merging.kernels.processor import has_half_instructions


@helper
def _bits(value: f32) -> u32:
    return f32(value).view(u32)


@helper
def _value(bits: u32) -> f32:
    return u32(bits).view(f32)


@helper
def _plain_sum(a: f32, b: f32) -> f32:
    return a + b


@helper
def _sticky_sum(a: f32, b: f32) -> f32:
    """``a + b`` rounded to odd, which a later rounding can't mistake for an exact tie."""
    total = a + b
    part = total - a
    lost = (a - (total - part)) + (b - part)
    overshot = u32(u32(_bits(total) ^ _bits(lost)) >> u32(31))
    return _value(u32(_bits(total) - overshot) | u32(1)) if abs(lost) > f32(0) else total


@helper
def _decode_bf16(code: u32) -> f32:
    return _value(u32(code) << u32(16))


@helper
def _encode_bf16(value: f32) -> u32:
    bits = _bits(value)
    return u32(u32(bits + u32(0x7FFF) + (u32(bits >> u32(16)) & u32(1))) >> u32(16))


@helper
def _decode_f16(code: u32) -> f32:
    shifted = u32((u32(code) & u32(0x7FFF)) << u32(13))
    # Biasing the exponent by 224, then scaling by 2^-112, carries infinity and NaN over as well.
    normal = _value(shifted + u32(224 << 23)) * f32(2.0**-112)
    subnormal = _value(shifted + u32(113 << 23)) - f32(2.0**-14)
    magnitude = subnormal if np.int32(shifted) < np.int32(1 << 23) else normal
    return _value(_bits(magnitude) | u32((u32(code) & u32(0x8000)) << u32(16)))


@helper
def _encode_f16(value: f32) -> u32:
    magnitude = abs(value)
    bits = _bits(magnitude)
    odd = u32(bits >> u32(13)) & u32(1)
    normal = u32(u32(bits - u32((112 << 23) - 0xFFF) + odd) >> u32(13))
    # Floats just above 0.5 are 2^-24 apart, as fp16's subnormals are: the addition rounds for us.
    subnormal = u32(_bits(magnitude + f32(0.5)) - _bits(f32(0.5)))
    code = subnormal if magnitude < f32(2.0**-14) else min(normal, u32(0x7C00))
    return u32(code | (u32(_bits(value) >> u32(16)) & u32(0x8000)))


@helper
def _unbiased_bf16(a: f32, b: f32, dither: u32) -> u32:
    return u32(u32(_bits(a + b) + u32(dither >> u32(16))) >> u32(16))


@helper
def _unbiased_f16(a: f32, b: f32, dither: u32) -> u32:
    magnitude = abs(a + b)
    # Subnormals are spaced like the lowest normal numbers, so they are rounded among those.
    lifted = magnitude < f32(2.0**-14)
    bits = _bits(magnitude + (f32(2.0**-14) if lifted else f32(0)))
    bias = u32(113 << 23) if lifted else u32(112 << 23)
    code = u32(u32(bits - bias + u32(dither >> u32(19))) >> u32(13))
    return u32(min(code, u32(0x7C00)) | (u32(_bits(a + b) >> u32(16)) & u32(0x8000)))


@helper
def _unbiased_f32(a: f32, b: f32, dither: u32) -> u32:
    # float64 has 29 bits to spare, as float32 has for the 16-bit formats.
    bits = np.float64(np.float64(a) + np.float64(b)).view(np.uint64)
    truncated = np.uint64(bits + np.uint64(dither >> u32(3))) & np.uint64(0xFFFFFFFF_E0000000)
    return _bits(f32(np.uint64(truncated).view(np.float64)))


class Format(NamedTuple):
    pointer: Any
    decode: Callable[[u32], f32]
    encode: Callable[[f32], u32]  # To the nearest code, ties to even. Not for NaN.
    add: Callable[[f32, f32], f32]  # The float32 sum that is to be encoded.
    add_unbiased: Callable[[f32, f32, u32], u32]  # Adds the dither below the last bit; truncates.
    nan: int


_SHORTS, _WORDS = types.CPointer(types.uint16), types.CPointer(types.uint32)
_F16 = (from_half, to_half) if has_half_instructions() else (_decode_f16, _encode_f16)

# A float32 sum lands on a false tie for 1 in 8,000 fp16 results, but only 1 in 65,000 bf16 ones.
FORMATS = {
    "BF16": Format(_SHORTS, _decode_bf16, _encode_bf16, _plain_sum, _unbiased_bf16, 0x7FC0),
    "F16": Format(_SHORTS, *_F16, _sticky_sum, _unbiased_f16, 0x7E00),
    "F32": Format(_WORDS, _value, _bits, _plain_sum, _unbiased_f32, 0x7FC00000),
}


@helper
def dither(start: u32, offset: int) -> u32:
    """Repeatable noise for the element that is ``offset`` past the one numbered ``start``."""
    x = u32(u32(start + u32(offset)) * u32(0x9E3779B1))
    return u32(u32(x ^ u32(x >> u32(15))) * u32(0x85EBCA6B))

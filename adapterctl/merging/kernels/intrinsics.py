"""The few machine operations that numba can't spell: explicit vectors, fp16, a loose sum."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_jitable, register_model

from adapterctl.merging.kernels.geometry import MASK_BITS, STRIP
from adapterctl.merging.kernels.processor import lanes

Pointer = Any
Lanes = Any
Lowered = tuple[Any, Callable[..., Any]]

FLOATS = types.CPointer(types.float32)
BYTES = types.CPointer(types.uint8)
INTEGERS = types.CPointer(types.int64)
INT = types.int64
LANES = lanes()

helper = register_jitable(error_model="numpy", forceinline=True)


def entry_point(*arguments: Any) -> Callable[[Callable[..., int]], Any]:
    return cfunc(INT(*arguments), error_model="numpy", forceinline=True)


class _LanesType(types.Type):  # type: ignore[misc]
    """`LANES` floats, which LLVM splits over the vector registers that the processor has."""


_LANES = _LanesType("Lanes")
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _vector_at(builder: Any, pointer: Any, index: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Lowered:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_vector_at(builder, values[0], values[1], _VECTOR), align=4)

    return _LANES(pointer, INT), lower


@intrinsic
def store(_: Any, pointer: Any, index: Any, vector: Any) -> Lowered:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _vector_at(builder, values[0], values[1], _VECTOR), align=4)

    return types.void(pointer, INT, _LANES), lower


@intrinsic
def spread(_: Any, value: Any) -> Lowered:
    """``value`` in every lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), values[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _LANES(types.float32), lower


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Lowered:
    """``a * b + c`` with one rounding, as IEEE 754 defines it: the same on every processor."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{LANES}f32")
        return builder.call(function, values)

    return _LANES(_LANES, _LANES, _LANES), lower


@intrinsic
def differing(_: Any, left: Any, right: Any, index: Any) -> Lowered:
    """A bit for each of `MASK_BITS` integers from ``index`` on, set where the two differ."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(context.get_value_type(left.dtype), MASK_BITS)
        a, b = (
            builder.load(_vector_at(builder, p, values[2], vector), align=1) for p in values[:2]
        )
        return builder.bitcast(builder.icmp_unsigned("!=", a, b), ir.IntType(MASK_BITS))

    return INT(left, right, INT), lower


@intrinsic
def from_half(_: Any, code: Any) -> Lowered:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        half = builder.bitcast(builder.trunc(values[0], ir.IntType(16)), ir.HalfType())
        return builder.fpext(half, ir.FloatType())

    return types.float32(types.uint32), lower


@intrinsic
def to_half(_: Any, value: Any) -> Lowered:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code = builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), ir.IntType(16))
        return builder.zext(code, ir.IntType(32))

    return types.uint32(types.float32), lower


@intrinsic
def pick(_: Any, condition: Any, yes: Any, no: Any) -> Lowered:
    """``yes if condition else no``, never as a branch."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*values)

    return types.float32(types.boolean, types.float32, types.float32), lower


@intrinsic
def stack_floats(_: Any) -> Lowered:
    """Room for `STRIP` floats, which stay in the fastest cache and alias nothing."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once(builder, ir.FloatType(), size=STRIP)

    return FLOATS(), lower


@intrinsic
def tally(_: Any, total: Any, term: Any) -> Lowered:
    """A sum that the compiler may reorder. For statistics only, never for a weight."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fadd(*values, flags=("reassoc", "contract"))

    return types.float32(types.float32, types.float32), lower

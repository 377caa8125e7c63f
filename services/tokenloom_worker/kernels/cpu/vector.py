"""A vector of 16 floats for Numba, and raw pointers to load it from.

The width is logical: LLVM maps a vector to one AVX-512 register, two AVX2 ones or four NEON ones,
and each lane goes through the same IEEE operations on all of them.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from tokenloom_worker.kernels.cpu.jit import intrinsic, kernel

LANES = 16
HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512bw"))

# What kernels see at run time. Python never holds a value of these types.
Vector = Any
Pointer = Any

INT32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(INT32, LANES)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


class VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


register_model(VectorType)(VectorModel)
_vector = VectorType()


def emit_load(builder: Any, pointer: Any, kind: Any = FLOATS) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, FLOATS.as_pointer()), align=4)


def emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(FLOATS, None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(INTS, [0] * LANES))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{LANES}f32")
    return builder.call(function, [a, b, c])


def _emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, args: emit(builder, *args)


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """A float32 pointer from an integer address."""
    kind = ir.FloatType().as_pointer()
    signature = types.CPointer(types.float32)(types.intp)
    return signature, _emitter(lambda builder, address: builder.inttoptr(address, kind))


@intrinsic
def as_ints(_: Any, pointer: Any) -> Any:
    """The same memory, as 64-bit integers."""
    kind = ir.IntType(64).as_pointer()
    signature = types.CPointer(types.int64)(pointer)
    return signature, _emitter(lambda builder, pointer: builder.bitcast(pointer, kind))


@intrinsic
def _is_set(_: Any, pointer: Any) -> Any:
    return types.boolean(pointer), _emitter(cgutils.is_not_null)


@overload(bool)
def _truth(pointer):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda
    return (lambda pointer: _is_set(pointer)) if isinstance(pointer, types.CPointer) else None


@intrinsic
def advance(_: Any, pointer: Any, elements: Any) -> Any:
    return pointer(pointer, types.intp), _emitter(lambda builder, p, i: builder.gep(p, [i]))


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    def emit(builder: Any, pointer: Any, index: Any) -> Any:
        return emit_load(builder, builder.gep(pointer, [index]))

    return _vector(pointer, types.intp), _emitter(emit)


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    def emit(builder: Any, pointer: Any, index: Any, value: Any) -> None:
        emit_store(builder, builder.gep(pointer, [index]), value)

    return types.void(pointer, types.intp, _vector), _emitter(emit)


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    return _vector(types.float32), _emitter(emit_splat)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    signature = types.float32(_vector, types.intp)
    return signature, _emitter(lambda builder, v, i: builder.extract_element(v, i))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    return _vector(_vector, _vector, _vector), _emitter(emit_fma)


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a < b. A NaN compares false."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _vector(_vector, _vector, _vector, _vector), _emitter(emit)


@intrinsic
def low_bits_as_exponent(_: Any, vector: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        shifted = builder.shl(builder.bitcast(vector, INTS), ir.Constant(INTS, [23] * LANES))
        return builder.bitcast(shifted, FLOATS)

    return _vector(_vector), _emitter(emit)


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        emit = _emitter(lambda builder, a, b: getattr(builder, instruction)(a, b))
        return _vector(_vector, _vector), emit

    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda
        return (lambda a, b: apply(a, b)) if a == b == _vector else None

    overload(symbol)(choose)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@kernel
def sum_lanes(vector: Vector) -> np.float32:
    total: np.float32 = lane(vector, 0)
    for index in range(1, LANES):
        total += lane(vector, index)
    return total


@intrinsic
def spread_max(_: Any, vector: Any) -> Any:
    """The greatest lane, in every lane. None may be NaN."""

    def emit(builder: Any, vector: Any) -> Any:
        for distance in (8, 4, 2, 1):
            partners = ir.Constant(INTS, [index ^ distance for index in range(LANES)])
            other = builder.shuffle_vector(vector, vector, partners)
            vector = builder.select(builder.fcmp_ordered("<", vector, other), other, vector)
        return vector

    return _vector(_vector), _emitter(emit)


@kernel
def exp(x: Vector) -> Vector:
    """e ** x to about one ulp; 0 below -87, capped at e ** 88. libm's varies by machine."""
    clamped = if_less(x, splat(-87.0), splat(-87.0), if_less(splat(88.0), x, splat(88.0), x))
    # x = n ln 2 + r. Adding 1.5 * 2 ** 23 rounds to an integer, and leaves n + 127 in the low bits.
    rounder = splat(12582912.0 + 127.0)
    biased = fma(clamped, splat(1.4426950408889634), rounder)
    n = biased - rounder
    r = fma(n, splat(-0.693359375), clamped)  # ln 2 in two parts, so that this product is exact
    r = fma(n, splat(2.1219444005469057e-4), r)
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, r, splat(coefficient))
    return if_less(x, splat(-87.0), splat(0.0), series * low_bits_as_exponent(biased))

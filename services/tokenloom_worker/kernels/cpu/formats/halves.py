"""Converts vectors between float32 and the 16-bit floats, which are held as integers.

For float16 on an x86 without F16C, such as QEMU's default, LLVM would call a library that is not
loaded. The same bits are then worked out in integers.
"""

import platform
from typing import Any

from llvmlite import ir

from tokenloom_worker.kernels.cpu.jit import target_has
from tokenloom_worker.kernels.cpu.vector import FLOATS, INTS, LANES

SHORTS = ir.VectorType(ir.IntType(16), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


def constant(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * LANES)


def emit_from_float16(builder: Any, stored: Any) -> Any:
    if _has_instructions():
        return builder.fpext(builder.bitcast(stored, _HALVES), FLOATS)
    bits = builder.zext(stored, INTS)
    size = builder.shl(builder.and_(bits, _int(0x7FFF)), _int(13))
    rebiased = builder.fmul(builder.bitcast(size, FLOATS), constant(FLOATS, 2.0**112))
    finite = builder.icmp_unsigned("<", size, _int(0x7C00 << 13))
    size = builder.select(
        finite, builder.bitcast(rebiased, INTS), builder.or_(size, _int(255 << 23))
    )
    sign = builder.shl(builder.and_(bits, _int(0x8000)), _int(16))
    return builder.bitcast(builder.or_(sign, size), FLOATS)


def emit_to_float16(builder: Any, floats: Any) -> Any:
    if _has_instructions():
        return builder.bitcast(builder.fptrunc(floats, _HALVES), SHORTS)
    bits = builder.bitcast(floats, INTS)
    size = builder.and_(bits, _int(2**31 - 1))
    # Adding a half rounds to the subnormals' step, and leaves their count in the low bits.
    subnormal = builder.fadd(builder.bitcast(size, FLOATS), constant(FLOATS, 0.5))
    half = builder.sub(builder.bitcast(subnormal, INTS), _int(126 << 23))
    for least, larger in (
        (113 << 23, _shift_rounding(builder, builder.sub(size, _int(112 << 23)), 13)),
        (143 << 23, _int(0x7C00)),  # infinity
        ((255 << 23) + 1, _int(0x7E00)),  # NaN
    ):
        half = builder.select(builder.icmp_unsigned(">=", size, _int(least)), larger, half)
    sign = builder.and_(builder.lshr(bits, _int(16)), _int(0x8000))
    return builder.trunc(builder.or_(sign, half), SHORTS)


def emit_from_bfloat16(builder: Any, stored: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(stored, INTS), _int(16)), FLOATS)


def emit_to_bfloat16(builder: Any, floats: Any) -> Any:
    return builder.trunc(_shift_rounding(builder, builder.bitcast(floats, INTS), 16), SHORTS)


def _has_instructions() -> bool:
    return platform.machine() != "x86_64" or target_has("f16c")


def _shift_rounding(builder: Any, bits: Any, count: int) -> Any:
    """To the nearest, and a tie to even."""
    odd = builder.and_(builder.lshr(bits, _int(count)), _int(1))
    return builder.lshr(
        builder.add(bits, builder.add(odd, _int(2 ** (count - 1) - 1))), _int(count)
    )


def _int(value: int) -> Any:
    return constant(INTS, value)

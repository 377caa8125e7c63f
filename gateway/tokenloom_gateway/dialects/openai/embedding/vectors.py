"""Scales and packs an embedding. The gateway has no NumPy."""

import math
import struct
from typing import Literal

Dtype = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]

_INT16_RANGE = 32760  # llama.cpp's
_FLOAT16_MAX = 65504.0
# Bits of mantissa, the exponent of the smallest normal number, and the largest finite number.
_FLOAT8 = {"fp8_e4m3": (3, -6, 448.0), "fp8_e5m2": (2, -14, 57344.0)}


def normalized(values: list[float], norm: int) -> list[float]:
    """To length 1 under the p-norm. As in llama.cpp, 0 scales the largest value to an int16's."""
    if not (largest := max(map(abs, values), default=0)):
        return values
    if norm:
        length = largest * sum(abs(value / largest) ** norm for value in values) ** (1 / norm)
    else:
        length = largest / _INT16_RANGE
    return [value / length for value in values]


def packed(values: list[float], dtype: Dtype, big_endian: bool) -> bytes:
    """Rounds to the nearest, and ties to even. A value that is out of range becomes the largest."""
    layout = f"{'>' if big_endian else '<'}{len(values)}"
    if dtype == "float32":
        return struct.pack(f"{layout}f", *values)
    if dtype == "float16":
        return struct.pack(
            f"{layout}e", *(max(-_FLOAT16_MAX, min(v, _FLOAT16_MAX)) for v in values)
        )
    if dtype == "bfloat16":
        words = struct.unpack(f"{layout}I", struct.pack(f"{layout}f", *values))
        return struct.pack(f"{layout}H", *((w + 0x7FFF + (w >> 16 & 1)) >> 16 for w in words))
    return bytes(_float8(value, *_FLOAT8[dtype]) for value in values)


def _float8(value: float, mantissa_bits: int, min_exponent: int, largest: float) -> int:
    size = min(abs(value), largest)
    exponent = max(math.frexp(size)[1] - 1, min_exponent) if size else min_exponent
    # This includes the leading 1 of a normal number, which carries into the exponent's bits.
    steps = round(math.ldexp(size, mantissa_bits - exponent))
    sign = 0x80 if math.copysign(1, value) < 0 else 0
    return sign | ((exponent - min_exponent) << mantissa_bits) + steps

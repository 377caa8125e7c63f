"""Activations in 8 bits, with a scale for each RUN of them.

A run is its RUN bytes, and then four floats: the scale, the sum of its scaled values, and that of
each half. The sums multiply the weights' offsets.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats.coded.dots import LARGEST_ACTIVATION
from tokenloom_worker.kernels.cpu.jit import intrinsic, kernel
from tokenloom_worker.kernels.cpu.vector import (
    INT32,
    INTS,
    LANES,
    Pointer,
    advance,
    fma,
    load,
    splat,
)

RUN = 2 * LANES
SCALE, SUM, HALF_SUMS, RUN_FLOATS = (RUN // 4 + field for field in (0, 1, 2, 4))
_ROUNDER = 12582912.0  # adding 1.5 * 2 ** 23 rounds to an integer, and leaves it in the low bits


@kernel
def quantize_row(x: Pointer, width: int, out: Pointer) -> None:
    """`x` is padded with zeros to whole runs."""
    for run in range((width + RUN - 1) // RUN):
        low, high = load(x, run * RUN), load(x, run * RUN + LANES)
        # Integers cannot carry a NaN, so the scale does.
        scale = _largest(low, high) / np.float32(LARGEST_ACTIVATION)
        inverse, target = splat(np.float32(1) / scale), advance(out, run * RUN_FLOATS)
        first = _store_bytes(target, fma(low, inverse, splat(_ROUNDER)))
        second = _store_bytes(advance(target, LANES // 4), fma(high, inverse, splat(_ROUNDER)))
        target[SCALE], target[SUM] = scale, np.float32(first + second) * scale
        target[HALF_SUMS] = np.float32(first) * scale
        target[HALF_SUMS + 1] = np.float32(second) * scale


@intrinsic
def _largest(_: Any, first: Any, second: Any) -> Any:
    """The largest magnitude, and at least 1e-30. Magnitudes, NaN last, sort as their bits do."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        largest = INT32(int(np.float32(1e-30).view(np.int32)))
        unsigned = ir.Constant(INTS, [2**31 - 1] * LANES)
        for vector in args:
            own = _reduce(builder, "umax", builder.and_(builder.bitcast(vector, INTS), unsigned))
            largest = builder.select(builder.icmp_unsigned(">", own, largest), own, largest)
        return builder.bitcast(largest, ir.FloatType())

    return types.float32(first, second), emit


@intrinsic
def _store_bytes(_: Any, pointer: Any, vector: Any) -> Any:
    """Stores each lane's low byte, and returns their sum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(ir.IntType(8), LANES)
        values = builder.trunc(builder.bitcast(args[1], INTS), kind)
        builder.store(values, builder.bitcast(args[0], kind.as_pointer()), align=4)
        return _reduce(builder, "add", builder.sext(values, INTS))

    return types.int32(pointer, vector), emit


def _reduce(builder: Any, operation: str, vector: Any) -> Any:
    name, kind = f"llvm.vector.reduce.{operation}.v{LANES}i32", ir.FunctionType(INT32, [INTS])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [vector])

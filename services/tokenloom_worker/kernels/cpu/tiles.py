"""The one multiply-accumulate loop behind every matrix product and both halves of attention.

Its right-hand side is a row of panels. A panel holds LANES columns as [depth, LANES], so a step
along the depth is one vector. Every output is one chain of fused multiply-adds in depth order.
The shape of the register tile decides only how many chains run at once, never their bits.
"""

import itertools
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.jit import intrinsic, kernel
from tokenloom_worker.kernels.cpu.vector import (
    FLOATS,
    INT32,
    INTS,
    LANES,
    Pointer,
    advance,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)

# Numba has no 16-bit floats, so an integer type stands for each format.
BFLOAT16, FLOAT16, FLOAT32 = np.uint16, np.int16, np.float32

TILE_ROWS = 6
# Vectors that stay in registers beside the operands.
_ACCUMULATORS = 24 if binding.get_host_cpu_features().get("avx512f") else 6
_PREFETCH_BYTES = 1024


def _tile_shapes() -> list[tuple[int, int]]:
    """(rows, panels). Few rows take more panels, to have enough independent chains in flight."""
    shapes = itertools.product(range(1, TILE_ROWS + 1), (1, 2, 4))
    return [(rows, panels) for rows, panels in shapes if rows * panels <= _ACCUMULATORS]


def _emit_widening_load(builder: Any, pointer: Any, element: Any) -> Any:
    if element == types.float32:
        return emit_load(builder, pointer)
    if element == types.int16:
        halves = emit_load(builder, pointer, ir.VectorType(ir.HalfType(), LANES))
        return builder.fpext(halves, FLOATS)
    # bfloat16 is the top half of a float32. Packing puts columns i and i + 8 in one 32-bit word,
    # so that a shift and a mask widen all sixteen.
    words = ir.VectorType(INT32, LANES // 2)
    pairs = emit_load(builder, pointer, words)
    low = builder.shl(pairs, ir.Constant(words, [16] * words.count))
    high = builder.and_(pairs, ir.Constant(words, [-65536] * words.count))
    joined = builder.shuffle_vector(low, high, ir.Constant(INTS, list(range(LANES))))
    return builder.bitcast(joined, FLOATS)


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    byte_pointer = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [byte_pointer, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    ahead = builder.gep(builder.bitcast(pointer, byte_pointer), [INT32(_PREFETCH_BYTES)])
    builder.call(function, [ahead, INT32(0), INT32(3), INT32(1)])  # read, keep, data


def _emit_tile(builder: Any, rows: int, panels: int, element: Any, args: Any) -> None:
    x, x_stride, weights, panel_stride, depth, out, out_stride = args

    def at(pointer: Any, stride: Any, index: int) -> Any:
        return builder.gep(pointer, [builder.mul(stride, stride.type(index))])

    targets = {
        (row, panel): builder.gep(at(out, out_stride, row), [INT32(panel * LANES)])
        for row in range(rows)
        for panel in range(panels)
    }
    sums = {
        cell: cgutils.alloca_once_value(builder, emit_load(builder, target))
        for cell, target in targets.items()
    }
    with cgutils.for_range(builder, depth) as loop:
        step = at(weights, loop.index, LANES)
        columns = []
        for panel in range(panels):
            pointer = at(step, panel_stride, panel)
            _emit_prefetch(builder, pointer)
            columns.append(_emit_widening_load(builder, pointer, element))
        for row in range(rows):
            scalar = builder.load(builder.gep(at(x, x_stride, row), [loop.index]))
            factor = emit_splat(builder, scalar)
            for panel, column in enumerate(columns):
                total = sums[row, panel]
                builder.store(emit_fma(builder, factor, column, builder.load(total)), total)
    for cell, target in targets.items():
        emit_store(builder, target, builder.load(sums[cell]))


@intrinsic
def _tile(_: Any, rows: Any, panels: Any, operands: Any) -> Any:
    """Runs the unrolled loop for one of the tile shapes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[2])
        for shape in _tile_shapes():
            pairs = zip(args[:2], shape, strict=True)
            same = [builder.icmp_signed("==", given, given.type(size)) for given, size in pairs]
            with builder.if_then(builder.and_(*same)):
                _emit_tile(builder, *shape, operands[2].dtype, values)

    return types.void(types.intp, types.intp, operands), emit


@kernel
def multiply_add(
    x: Pointer,
    x_stride: int,
    rows: int,
    weights: Pointer,
    panel_stride: int,
    panels: int,
    depth: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """out[rows, panels * LANES] += x[rows, depth] @ weights[panels, depth, LANES]."""
    for row in range(0, rows, TILE_ROWS):
        tile_rows = min(TILE_ROWS, rows - row)
        tile_x = advance(x, row * x_stride)
        panel = 0
        while panel < panels:
            fit = min(_ACCUMULATORS // tile_rows, panels - panel)
            tile_panels = 4 if fit >= 4 else 2 if fit >= 2 else 1
            first = advance(weights, panel * panel_stride)
            target = advance(out, row * out_stride + panel * LANES)
            operands = (tile_x, x_stride, first, panel_stride, depth, target, out_stride)
            _tile(tile_rows, tile_panels, operands)
            panel += tile_panels


@intrinsic
def weights_at(_: Any, address: Any, like: Any) -> Any:
    """A pointer to weights in the format of the array `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.intp, like), emit


@intrinsic
def store_widened(_: Any, out: Any, weights: Any) -> Any:
    """Writes one step of a panel to `out` as LANES floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store(builder, args[0], _emit_widening_load(builder, args[1], weights.dtype))

    return types.void(out, weights), emit

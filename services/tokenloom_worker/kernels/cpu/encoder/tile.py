"""The multiply-accumulate loop of an encoder, whose products have many rows.

Unlike the decoder's loop in ../tiles.py, this one reads any strided operands and starts its sums
from a bias, which suits attention too. As there, every output is one chain of
fused multiply-adds in depth order, whatever the shape of the tile.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats.tile_ir import emit_prefetch
from tokenloom_worker.kernels.cpu.jit import intrinsic
from tokenloom_worker.kernels.cpu.vector import (
    INT32,
    LANES,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)

TILE_ROWS = 6


def tile_of(vectors: int) -> Callable[..., None]:
    """A kernel for out[rows, vectors * LANES] = start + left[rows, depth] @ right[depth, ...].

    It takes `rows` (at most TILE_ROWS), `depth`, and these tuples, whose strides count floats:
    left (pointer, row stride, depth stride), right (pointer, depth stride), start and out
    (pointer, row stride), and ahead (pointer, depth stride) to prefetch, or None.
    """

    @intrinsic
    def tile(
        _: Any, rows: Any, depth: Any, left: Any, right: Any, start: Any, out: Any, ahead: Any
    ) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            given = args[2:-1] if ahead == types.none else args[2:]
            operands = [cgutils.unpack_tuple(builder, operand) for operand in given]
            for height in range(1, TILE_ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", args[0], args[0].type(height))):
                    _emit_tile(builder, height, vectors, args[1], operands)

        return types.void(types.intp, types.intp, left, right, start, out, ahead), emit

    return tile


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, builder.gep(args[0], [args[1]]))

    return types.void(pointer, types.intp), emit


def _emit_tile(builder: Any, rows: int, vectors: int, depth: Any, operands: list[Any]) -> None:
    left, right, start, out, *ahead = operands

    def at(pointer: Any, stride: Any, index: Any, vector: int = 0) -> Any:
        index = stride.type(index) if isinstance(index, int) else index
        return builder.gep(
            builder.gep(pointer, [builder.mul(stride, index)]), [INT32(vector * LANES)]
        )

    sums = {
        (row, vector): cgutils.alloca_once_value(
            builder, emit_load(builder, at(start[0], start[1], row, vector))
        )
        for row in range(rows)
        for vector in range(vectors)
    }
    lefts = [at(left[0], left[1], row) for row in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        for pointer, stride in ahead:
            emit_prefetch(builder, at(pointer, stride, loop.index), locality=2)
        columns = [
            emit_load(builder, at(right[0], right[1], loop.index, vector))
            for vector in range(vectors)
        ]
        for row, pointer in enumerate(lefts):
            factor = emit_splat(builder, builder.load(at(pointer, left[2], loop.index)))
            for vector, column in enumerate(columns):
                total = sums[row, vector]
                builder.store(emit_fma(builder, factor, column, builder.load(total)), total)
    for (row, vector), total in sums.items():
        emit_store(builder, at(out[0], out[1], row, vector), builder.load(total))

"""LoRA: scale * b(a(x)) for each row that has an adapter, which the next product adds to its sums.

Both factors are lists of runs of vectors, and both steps multiply a run with a row lane by lane,
in one chain of fused multiply-adds. So nothing but the row and its adapter decides a bit.

  a: [rank, inputs / LANES, LANES]. A run's lanes are then summed by halves.
  b: [outputs / LANES, rank, LANES]. The row is the first step's results, each in every lane.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats import halves
from tokenloom_worker.kernels.cpu.jit import intrinsic, kernel
from tokenloom_worker.kernels.cpu.ops.rows import copy_floats, store_within
from tokenloom_worker.kernels.cpu.program import ADAPTER_ROWS, Rows, Step, row_of
from tokenloom_worker.kernels.cpu.structs import Ints
from tokenloom_worker.kernels.cpu.vector import (
    FLOATS,
    HAS_AVX512,
    INTS,
    LANES,
    Pointer,
    advance,
    as_ints,
    emit_fma,
    emit_load,
    emit_store,
    floats_at,
    load,
    splat,
    store,
)

# Runs that are read side by side, from places far apart. With an adapter for each stream, memory
# sets the pace, and a core reads eight streams a third faster than one.
_STREAMS = 8 if HAS_AVX512 else 4
# In a prompt, rows share an adapter, and each weight that is read serves several of them.
_TILE_ROWS, _TILE_STREAMS = (4, 4) if HAS_AVX512 else (2, 2)


class Width(IntEnum):
    """How a factor's values are stored."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2


# An adapter is a table with one of these for each target. Rank 0 leaves the target as it is.
ENTRY = np.dtype(
    [(name, np.int64) for name in ("rank", "a", "a_width", "b", "b_width")] + [("scale", "f4")],
    align=True,
)
_ENTRY_WORDS, _SCALE_WORD = ENTRY.itemsize // 8, 5
_WIDENING = {
    Width.FLOAT32: (FLOATS, lambda _, vector: vector),
    Width.BFLOAT16: (halves.SHORTS, halves.emit_from_bfloat16),
    Width.FLOAT16: (halves.SHORTS, halves.emit_from_float16),
}


class Updates(NamedTuple):
    source: Rows
    target: Rows  # laid out like the product's sums
    # [part_count, 4]: a target's number or -1, its outputs, its first column, and the columns
    # from one of its vectors to the next.
    parts: Ints
    part_count: int


def scratch_floats(inputs: int, rank: int) -> int:
    return (1 + ADAPTER_ROWS * (rank + -(-inputs // LANES))) * LANES


@kernel
def find_updates(op: Updates, step: Step, task: int, scratch: Pointer) -> None:
    """One projection, for some rows that have the same adapter."""
    batch, index = divmod(task, op.part_count)
    first, rows = step.adapter_batches[2 * batch], step.adapter_batches[2 * batch + 1]
    part, table = advance(op.parts, 4 * index), floats_at(step.adapters[first])
    number, outputs, spacing = part[0], part[1], part[3]
    out, stride = advance(row_of(op.target, first), part[2]), op.target.stride
    entry = advance(as_ints(table), max(number, 0) * _ENTRY_WORDS)
    if number < 0 or not entry[0]:
        for row in range(rows):
            for vector in range((outputs + LANES - 1) // LANES):
                own = advance(out, row * stride + vector * spacing)
                store_within(own, 0, splat(-0.0), outputs - vector * LANES)  # x + -0 is any x
        return

    rank, inner = entry[0], advance(scratch, LANES)
    x, x_stride = _whole_vectors(op.source, first, rows, advance(inner, rows * rank * LANES))
    a = entry[1], entry[2], (op.source.width + LANES - 1) // LANES
    _multiply(a, 0, rank, rows, x, x_stride, inner, rank * LANES, LANES)
    scale = splat(table[2 * (number * _ENTRY_WORDS + _SCALE_WORD)])
    for index in range(0, rows * rank * LANES, LANES):
        store(inner, index, _spread_sum(load(inner, index)) * scale)

    b, whole = (entry[3], entry[4], rank), outputs // LANES
    _multiply(b, 0, whole, rows, inner, rank * LANES, out, stride, spacing)
    for row in range(rows if outputs % LANES else 0):  # the columns that follow are another task's
        _multiply(b, whole, whole + 1, 1, advance(inner, row * rank * LANES), 0, scratch, 0, 0)
        copy_floats(scratch, advance(out, row * stride + whole * spacing), outputs % LANES)


@kernel
def _whole_vectors(source: Rows, first: int, rows: int, spare: Pointer) -> tuple[Pointer, int]:
    """The rows and their stride. Ragged ones are copied: padding may hold an earlier step's NaN."""
    if source.width % LANES == 0:
        return row_of(source, first), source.stride
    stride = (source.width // LANES + 1) * LANES
    for row in range(rows):
        store(spare, (row + 1) * stride - LANES, splat(0.0))
        copy_floats(row_of(source, first + row), advance(spare, row * stride), source.width)
    return spare, stride


@kernel
def _multiply(
    factor: tuple[int, int, int],  # its address, its Width, and the vectors in a run
    first: int,
    end: int,
    rows: int,
    x: Pointer,
    x_stride: int,
    out: Pointer,
    out_stride: int,
    spacing: int,
) -> None:
    """For each row and each of these runs, writes a vector of sums at run * spacing."""
    tiled = rows - rows % _TILE_ROWS
    apart = (end - first + _TILE_STREAMS - 1) // _TILE_STREAMS
    for start in range(first, first + apart):
        for row in range(0, tiled, _TILE_ROWS):
            own = advance(x, row * x_stride), x_stride, advance(out, row * out_stride), out_stride
            _multiply_tile(factor, (start, apart, end - 1, spacing), own)
    apart = (end - first + _STREAMS - 1) // _STREAMS
    for start in range(first, first + apart):
        for row in range(tiled, rows):
            own = advance(x, row * x_stride), x_stride, advance(out, row * out_stride), out_stride
            _multiply_row(factor, (start, apart, end - 1, spacing), own)


def _multiplier(row_count: int, stream_count: int) -> Any:
    @intrinsic
    def multiply(_: Any, factor: Any, runs: Any, rows: Any) -> Any:
        """`runs` is (first, apart, last, spacing). A stream that would pass the last repeats it.

        `rows` is (x, its stride, out, its stride).
        """

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            address, width, length = cgutils.unpack_tuple(builder, args[0])
            first, apart, last, spacing = cgutils.unpack_tuple(builder, args[1])
            x, x_stride, out, out_stride = cgutils.unpack_tuple(builder, args[2])
            number, own_runs = first.type, []
            for stream in range(stream_count):
                run = builder.add(first, builder.mul(apart, number(stream)))
                own_runs.append(builder.select(builder.icmp_signed("<", run, last), run, last))

            def at(pointer: Any, count: Any, step: Any) -> Any:
                return builder.gep(pointer, [builder.mul(count, step)])

            indices = list(map(number, range(row_count)))
            xs = [builder.bitcast(at(x, row, x_stride), FLOATS.as_pointer()) for row in indices]
            outs = [at(out, row, out_stride) for row in indices]
            targets = [at(row, run, spacing) for run in own_runs for row in outs]
            for kind, (stored, widen) in _WIDENING.items():
                with builder.if_then(builder.icmp_signed("==", width, number(kind.value))):
                    weights = builder.inttoptr(address, stored.as_pointer())
                    streams = [at(weights, run, length) for run in own_runs]
                    totals = _emit_chains(builder, streams, stored, widen, length, xs)
                    for target, total in zip(targets, totals, strict=True):
                        emit_store(builder, target, total)

        return types.void(types.UniTuple(types.intp, 3), types.UniTuple(types.intp, 4), rows), emit

    return multiply


_multiply_row, _multiply_tile = _multiplier(1, _STREAMS), _multiplier(_TILE_ROWS, _TILE_STREAMS)


def _emit_chains(
    builder: Any, streams: list[Any], stored: Any, widen: Any, length: Any, xs: list[Any]
) -> list[Any]:
    """The sums of each stream with each row, stream by stream."""
    zero = halves.constant(FLOATS, 0.0)
    totals = [[cgutils.alloca_once_value(builder, zero) for _ in xs] for _ in streams]
    with cgutils.for_range(builder, length) as loop:
        factors = [emit_load(builder, builder.gep(x, [loop.index])) for x in xs]
        for stream, own_totals in zip(streams, totals, strict=True):
            weight = widen(builder, emit_load(builder, builder.gep(stream, [loop.index]), stored))
            for factor, total in zip(factors, own_totals, strict=True):
                builder.store(emit_fma(builder, factor, weight, builder.load(total)), total)
    return [builder.load(total) for own_totals in totals for total in own_totals]


@intrinsic
def _spread_sum(_: Any, vector: Any) -> Any:
    """The sum of the lanes, by halves, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        for distance in (8, 4, 2, 1):
            partners = ir.Constant(INTS, [index ^ distance for index in range(LANES)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, partners))
        return total

    return vector(vector), emit

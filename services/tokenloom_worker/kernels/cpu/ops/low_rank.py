"""LoRA: scale * b(a(x)) for each row that has an adapter, which the next product adds to its sums.

Both factors are lists of runs of vectors, and both steps multiply a run with a row lane by lane,
in one chain of fused multiply-adds. So nothing but the row and its adapter decides a bit.

  a: [rank, inputs / LANES, LANES]. A run's lanes are then summed in order.
  b: [outputs / LANES, rank, LANES]. The row is the first step's results, each in every lane.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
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
    sum_lanes,
)

# Runs that are read side by side, from places far apart. With an adapter for each stream, memory
# sets the pace, and a core reads eight streams a third faster than one.
_STREAMS = 8 if HAS_AVX512 else 4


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
_ENTRY_WORDS = ENTRY.itemsize // 8


class Updates(NamedTuple):
    source: Rows
    target: Rows  # laid out like the product's sums
    # [count, 4]: a target's number or -1, its outputs, its first column, and the columns from one
    # of its vectors to the next.
    parts: Ints
    count: int


def scratch_floats(inputs: int, rank: int) -> int:
    return (_STREAMS + ADAPTER_ROWS * (-(-inputs // LANES) + rank)) * LANES


@kernel
def find_updates(op: Updates, step: Step, task: int, sums: Pointer) -> None:
    """One projection, for some rows that have the same adapter."""
    batch, index = divmod(task, op.count)
    first, rows = step.adapter_batches[2 * batch], step.adapter_batches[2 * batch + 1]
    part = advance(op.parts, 4 * index)
    number, outputs, spacing = part[0], part[1], part[3]
    out, vectors = advance(row_of(op.target, first), part[2]), (outputs + LANES - 1) // LANES
    entry = advance(as_ints(floats_at(step.adapters[first])), max(number, 0) * _ENTRY_WORDS)
    if number < 0 or not entry[0]:
        for row in range(rows):
            for vector in range(vectors):
                own = advance(out, row * op.target.stride + vector * spacing)
                store_within(own, 0, splat(-0.0), outputs - vector * LANES)  # x + -0 is any x
        return

    rank, depth = entry[0], (op.source.width + LANES - 1) // LANES
    scale = floats_at(step.adapters[first])[2 * (number * _ENTRY_WORDS + 5)]
    x = advance(sums, _STREAMS * LANES)
    inner = advance(x, rows * depth * LANES)
    for row in range(rows):  # a copy, since the padding may hold an earlier step's NaN
        store(x, ((row + 1) * depth - 1) * LANES, splat(0.0))
        copy_floats(
            row_of(op.source, first + row), advance(x, row * depth * LANES), op.source.width
        )

    apart = (rank + _STREAMS - 1) // _STREAMS
    for start in range(apart):
        for row in range(rows):
            own = advance(x, row * depth * LANES)
            _multiply_runs(entry[1], entry[2], (start, apart, rank, depth), own, sums)
            for stream, run in enumerate(range(start, rank, apart)):
                total = sum_lanes(load(sums, stream * LANES)) * scale
                store(inner, (row * rank + run) * LANES, splat(total))

    apart = (vectors + _STREAMS - 1) // _STREAMS
    for start in range(apart):
        for row in range(rows):
            own = advance(inner, row * rank * LANES)
            _multiply_runs(entry[3], entry[4], (start, apart, vectors, rank), own, sums)
            for stream, run in enumerate(range(start, vectors, apart)):
                own = advance(out, row * op.target.stride + run * spacing)
                store_within(own, 0, load(sums, stream * LANES), outputs - run * LANES)


@intrinsic
def _multiply_runs(_: Any, address: Any, width: Any, runs: Any, x: Any, sums: Any) -> Any:
    """`runs` is (first, apart, count, vectors in one). Writes a vector of sums for each stream.

    A stream that would pass the last run repeats that one.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, width, runs, x, sums = args
        first, apart, count, length = cgutils.unpack_tuple(builder, runs)
        number, starts = first.type, []
        last = builder.sub(count, number(1))
        for stream in range(_STREAMS):
            run = builder.add(first, builder.mul(apart, number(stream)))
            run = builder.select(builder.icmp_signed("<", run, last), run, last)
            starts.append(builder.mul(run, length))
        for kind in Width:
            with builder.if_then(builder.icmp_signed("==", width, number(kind.value))):
                _emit_chains(builder, kind, address, starts, length, x, sums)

    return types.void(types.intp, types.intp, types.UniTuple(types.intp, 4), x, sums), emit


def _emit_chains(
    builder: Any, kind: Width, address: Any, starts: list[Any], length: Any, x: Any, sums: Any
) -> None:
    stored, widen = {
        Width.FLOAT32: (FLOATS, lambda _, vector: vector),
        Width.BFLOAT16: (halves.SHORTS, halves.emit_from_bfloat16),
        Width.FLOAT16: (halves.SHORTS, halves.emit_from_float16),
    }[kind]
    weights = builder.inttoptr(address, stored.as_pointer())
    x, sums = (builder.bitcast(pointer, FLOATS.as_pointer()) for pointer in (x, sums))
    runs = [builder.gep(weights, [start]) for start in starts]
    totals = [cgutils.alloca_once_value(builder, halves.constant(FLOATS, 0.0)) for _ in runs]
    with cgutils.for_range(builder, length) as loop:
        factor = emit_load(builder, builder.gep(x, [loop.index]))
        for run, total in zip(runs, totals, strict=True):
            weight = widen(builder, emit_load(builder, builder.gep(run, [loop.index]), stored))
            builder.store(emit_fma(builder, factor, weight, builder.load(total)), total)
    for stream, total in enumerate(totals):
        emit_store(builder, builder.gep(sums, [length.type(stream)]), builder.load(total))

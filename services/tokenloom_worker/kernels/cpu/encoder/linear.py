"""An encoder's products with its weights, which also add the bias and apply GELU."""

from typing import NamedTuple

from tokenloom_worker.kernels.cpu.encoder.tile import TILE_ROWS, tile_of
from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.program import Rows, Step, row_of
from tokenloom_worker.kernels.cpu.structs import Floats
from tokenloom_worker.kernels.cpu.vector import (
    HAS_AVX512,
    LANES,
    Pointer,
    Vector,
    advance,
    exp,
    fma,
    if_less,
    load,
    splat,
    store,
)

GROUP_COLUMNS = (4 if HAS_AVX512 else 1) * LANES  # with TILE_ROWS, three quarters of the registers
# A task's rows, its group of weights and the next group fit in L2 together.
TASK_ROWS = 16 * TILE_ROWS
MOST_DEPTH = 768

_tile = tile_of(GROUP_COLUMNS // LANES)

# log(Phi(-a)) for a in [0, 6], highest power first. A minimax fit, weighted by GELU's error.
_LOG_TAIL = (
    1.91747564e-05,
    -0.000499404392,
    0.00548717142,
    -0.03684151,
    -0.318133666,
    -0.797907153,
    -0.693146731,
)


class Product(NamedTuple):
    source: Rows  # at most MOST_DEPTH columns. A deeper matrix takes several products
    target: Rows
    weights: Floats  # [groups, source.width, GROUP_COLUMNS]
    bias: Floats  # without one, the product adds to the target
    groups: int
    counted: int  # the index of the count of rows
    activated: int


@kernel
def encoder_multiply(op: Product, step: Step, task: int, _: Pointer) -> None:
    """One group of columns for one batch of rows."""
    batch, group = divmod(task, op.groups)
    rows, depth = step.counts[op.counted], op.source.width
    tiles, batches = (rows + TILE_ROWS - 1) // TILE_ROWS, (rows + TASK_ROWS - 1) // TASK_ROWS
    first_tile, end_tile = tiles * batch // batches, tiles * (batch + 1) // batches
    first, passes = first_tile * TILE_ROWS, end_tile - first_tile
    count = min(rows, end_tile * TILE_ROWS) - first
    column = group * GROUP_COLUMNS
    weights = advance(op.weights, column * depth), GROUP_COLUMNS
    # Each pass prefetches an equal part of the next task's weights.
    upcoming = advance(op.weights, (group + 1) % op.groups * GROUP_COLUMNS * depth)
    pace = (GROUP_COLUMNS + passes - 1) // passes
    for index in range(passes):
        # Tiles are of equal height, since a thin one would wait on latency.
        row, end = first + count * index // passes, first + count * (index + 1) // passes
        left = row_of(op.source, row), op.source.stride, 1
        out = advance(row_of(op.target, row), column), op.target.stride
        start = (advance(op.bias, column), 0) if op.bias else out
        ahead = advance(upcoming, index * pace * depth), pace
        _tile(end - row, depth, left, weights, start, out, ahead)
        if op.activated:
            for done in range(row, end):
                sums = advance(row_of(op.target, done), column)
                for offset in range(0, GROUP_COLUMNS, LANES):
                    store(sums, offset, _gelu(load(sums, offset)))


@kernel
def _gelu(x: Vector) -> Vector:
    """x * Phi(x) = max(x, 0) - |x| * Phi(-|x|), to within about 1e-7."""
    zero = splat(0.0)
    size = if_less(x, zero - x, zero - x, x)
    size = if_less(splat(6.0), size, splat(6.0), size)
    series = splat(_LOG_TAIL[0])
    for coefficient in _LOG_TAIL[1:]:
        series = fma(series, size, splat(coefficient))
    return if_less(x, zero, zero, x) - size * exp(series)

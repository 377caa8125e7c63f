"""An encoder's products with its weights, which also add the bias and apply GELU."""

from typing import NamedTuple

from tokenloom_worker.kernels.cpu.encoder.curves import gelu
from tokenloom_worker.kernels.cpu.encoder.tile import TILE_ROWS, prefetch, tile_of
from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.program import Rows, Step, row_of
from tokenloom_worker.kernels.cpu.structs import Floats
from tokenloom_worker.kernels.cpu.vector import HAS_AVX512, LANES, Pointer, advance, load, store

GROUP_COLUMNS = (4 if HAS_AVX512 else 1) * LANES  # with TILE_ROWS, three quarters of the registers
# A task's rows, its group of weights and the next group fit in L2 together.
TASK_ROWS = 16 * TILE_ROWS
MOST_DEPTH = 768

_tile = tile_of(GROUP_COLUMNS // LANES)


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
        for own in range(end - row):
            for offset in range(0, GROUP_COLUMNS, LANES):
                prefetch(out[0], own * op.target.stride + offset)
        _tile(end - row, depth, left, weights, start, out, ahead)
        if op.activated:
            for done in range(row, end):
                sums = advance(row_of(op.target, done), column)
                for offset in range(0, GROUP_COLUMNS, LANES):
                    store(sums, offset, gelu(load(sums, offset)))

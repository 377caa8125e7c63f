"""Operations that read packed matrices. See packing.py for the layout."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.formats import Tag, int8
from tokenloom_worker.kernels.cpu.formats.coded import rows as byte_rows
from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.ops.rows import gated, soft_capped
from tokenloom_worker.kernels.cpu.program import Count, Rows, Step, row_of, task_rows
from tokenloom_worker.kernels.cpu.structs import Floats, Ints
from tokenloom_worker.kernels.cpu.tiles import (
    fits_one_tile,
    lookahead,
    most_tile_rows,
    multiply_add,
    short_panel,
    store_widened,
    weights_at,
)
from tokenloom_worker.kernels.cpu.vector import (
    LANES,
    Pointer,
    advance,
    floats_at,
    load,
    splat,
    store,
)

GROUP_PANELS = 2  # narrow, so that a small matrix still divides evenly among threads
GROUP_COLUMNS = GROUP_PANELS * LANES
# A task's rows stay in L2 while the groups stream past them.
TASK_ROWS = 96
PRODUCT_SCRATCH_FLOATS = TASK_ROWS * 2 * GROUP_COLUMNS


class Matrices(NamedTuple):
    """One packed matrix, or one for each expert."""

    tag: Tag
    addresses: Ints  # [matrices, 2]: the panels, then the bias or 0
    groups: int  # of columns
    panel_stride: int  # in the format's elements


class Ending(IntEnum):
    STORE = 0
    ADD = 1
    GATE = 2


class Epilogue(NamedTuple):
    ending: int = Ending.STORE
    scale: float = 1.0
    limit: float = 0.0  # a soft cap, or the clamp of a gate's activation
    activation: int = 0


class Product(NamedTuple):
    source: Rows
    target: Rows
    matrices: Matrices
    epilogue: Epilogue
    task_groups: int
    counted: int  # the index of the count of rows or, with `batches`, of batches
    batches: Ints = None  # [batches, 3]: a matrix, a first row, and at most TASK_ROWS rows
    updates: Floats = None  # [rows, update_stride]: what rows with an adapter add to their sums
    update_stride: int = 0


class Quantised(NamedTuple):
    source: Rows
    target: Rows
    counted: int
    repeats: int
    order: Ints = None  # of the source's columns


class Lookup(NamedTuple):
    target: Rows
    table: Matrices
    scale: float


def groups_per_task(groups: int, threads: int) -> int:
    """Two, unless a thread would idle. A core reads memory faster in four streams than in two."""
    return 2 if groups % 2 == 0 and (groups % (2 * threads) == 0 or groups >= 32 * threads) else 1


@kernel
def multiply(op: Product, step: Step, task: int, sums: Pointer) -> None:
    """Some groups of columns for one batch of rows."""
    batch, group = divmod(task * op.task_groups, op.matrices.groups)
    if op.batches:
        fields = advance(op.batches, 3 * batch)
        matrix, first, count = fields[0], fields[1], fields[2]
    else:
        rows = step.counts[op.counted]
        batches = (rows + TASK_ROWS - 1) // TASK_ROWS
        matrix, first = 0, rows * batch // batches
        count = rows * (batch + 1) // batches - first
    fits = fits_one_tile(op.matrices.tag, count, op.task_groups * GROUP_PANELS)
    together = op.task_groups if fits else 1
    adapted = bool(op.updates) and step.counts[Count.ADAPTER_BATCHES.value] > 0
    for start in range(group, group + op.task_groups, together):
        _sum_groups(op, matrix, first, count, start, together, sums)
        if adapted:
            _add_updates(op, step, first, count, start, together, sums)
        for row in range(count):
            target = row_of(op.target, first + row)
            for index in range(together):
                own = advance(sums, (row * together + index) * GROUP_COLUMNS)
                _write_group(op.epilogue, own, target, start + index)


@kernel
def _sum_groups(
    op: Product, matrix: int, first: int, count: int, group: int, groups: int, sums: Pointer
) -> None:
    """`sums` becomes [count, the groups' columns]."""
    tag, addresses, _, stride = op.matrices
    biases, panels, width = (
        floats_at(addresses[2 * matrix + 1]),
        groups * GROUP_PANELS,
        groups * GROUP_COLUMNS,
    )
    for index in range(0, width, LANES):
        bias = load(biases, group * GROUP_COLUMNS + index) if biases else splat(0.0)
        for row in range(count):
            store(sums, row * width + index, bias)
    weights = advance(weights_at(tag, addresses[2 * matrix]), group * GROUP_PANELS * stride)
    # One pass streams its own weights. Several leave the time to fetch all of the next panels.
    streams = count <= most_tile_rows(tag) and stride > short_panel(tag)
    upcoming = advance(weights, lookahead(tag) if streams else panels * stride)
    x, x_stride, depth = row_of(op.source, first), op.source.stride, op.source.width
    multiply_add(tag, x, x_stride, count, weights, stride, panels, depth, sums, width, upcoming)


@kernel
def _add_updates(
    op: Product, step: Step, first: int, count: int, group: int, groups: int, sums: Pointer
) -> None:
    width = groups * GROUP_COLUMNS
    for row in range(count):
        if step.adapters[first + row]:
            own = advance(sums, row * width)
            updates = advance(op.updates, (first + row) * op.update_stride + group * GROUP_COLUMNS)
            for index in range(0, width, LANES):
                store(own, index, load(own, index) + load(updates, index))


@kernel
def _write_group(epilogue: Epilogue, sums: Pointer, target: Pointer, group: int) -> None:
    ending, scale, limit, activation = epilogue
    if ending == Ending.GATE:
        store(target, group * LANES, gated(activation, limit, load(sums, 0), load(sums, LANES)))
        return
    for index in range(0, GROUP_COLUMNS, LANES):
        column, value = group * GROUP_COLUMNS + index, load(sums, index) * splat(scale)
        if ending == Ending.ADD:
            value = load(target, column) + value
        elif limit:
            value = soft_capped(value, limit)
        store(target, column, value)


@kernel
def rows_to_int16(op: Quantised, step: Step, task: int, _: Pointer) -> None:
    for row in task_rows(task, step.counts[op.counted] * op.repeats):
        int8.quantize_row(row_of(op.source, row), op.source.width, row_of(op.target, row))


@kernel
def rows_to_int8(op: Quantised, step: Step, task: int, scratch: Pointer) -> None:
    for row in task_rows(task, step.counts[op.counted] * op.repeats):
        x = row_of(op.source, row)
        if op.order:
            for index in range(op.source.width):
                scratch[index] = x[op.order[index]]
            x = scratch
        byte_rows.quantize_row(x, op.source.width, row_of(op.target, row))


@kernel
def look_up(op: Lookup, step: Step, task: int, scratch: Pointer) -> None:
    """A token's embedding is one lane of one panel."""
    tag, addresses, _, stride = op.table
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        number, column = divmod(step.token_ids[row], LANES)
        panel = advance(weights_at(tag, addresses[0]), number * stride)
        target = row_of(op.target, row)
        for index in range(op.target.width):
            store_widened(tag, scratch, panel, index)
            target[index] = scratch[column] * np.float32(op.scale)

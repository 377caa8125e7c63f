"""An encoder's operations along each row. Widths are multiples of LANES."""

from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.program import Rows, Step, row_of, task_rows
from tokenloom_worker.kernels.cpu.structs import Floats, Ints
from tokenloom_worker.kernels.cpu.vector import (
    LANES,
    Pointer,
    fma,
    load,
    splat,
    store,
    sum_lanes,
)


class Gathered(NamedTuple):
    source: Rows
    indices: Ints  # the source's row for each of the target's
    target: Rows
    counted: int  # the index of the count of rows
    adds: int  # to the target, instead of replacing it


class NormedSum(NamedTuple):
    addend: Rows
    total: Rows  # becomes the layer norm of the sum of both
    weights: Floats
    biases: Floats
    epsilon: float
    counted: int


@kernel
def encoder_gather(op: Gathered, step: Step, task: int, _: Pointer) -> None:
    for row in task_rows(task, step.counts[op.counted]):
        x, out = row_of(op.source, op.indices[row]), row_of(op.target, row)
        for index in range(0, op.target.width, LANES):
            store(out, index, load(out, index) + load(x, index) if op.adds else load(x, index))


@kernel
def encoder_add_norm(op: NormedSum, step: Step, task: int, _: Pointer) -> None:
    width = op.total.width
    for row in task_rows(task, step.counts[op.counted]):
        x, addend = row_of(op.total, row), row_of(op.addend, row)
        sums, squares = splat(0.0), splat(0.0)
        for index in range(0, width, LANES):
            value = load(x, index) + load(addend, index)
            store(x, index, value)
            sums = sums + value
        mean = splat(sum_lanes(sums) / np.float32(width))
        for index in range(0, width, LANES):
            centred = load(x, index) - mean
            squares = fma(centred, centred, squares)
        scale = splat(1.0 / np.sqrt(sum_lanes(squares) / width + op.epsilon))
        for index in range(0, width, LANES):
            normed = (load(x, index) - mean) * scale
            store(x, index, fma(normed, load(op.weights, index), load(op.biases, index)))

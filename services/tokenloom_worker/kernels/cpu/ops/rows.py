"""Operations that work along each row: RMS norms, sums and gates."""

from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.program import Count, Rows, Step, row_of, task_rows
from tokenloom_worker.kernels.cpu.structs import Floats
from tokenloom_worker.kernels.cpu.vector import (
    LANES,
    Pointer,
    Vector,
    advance,
    exp,
    floats_at,
    fma,
    if_less,
    lane,
    load,
    splat,
    store,
    sum_lanes,
)
from tokenloom_worker.kernels.interface import Activation


class Normed(NamedTuple):
    source: Rows
    target: Rows
    weights: Floats  # [source.width]
    epsilon: float
    group: int  # each run of this many columns has its own root mean square
    first_column: int = 0  # the column of the source at which the target begins
    scale: float = 1.0


class Scaled(NamedTuple):
    source: Rows
    target: Rows
    scale: float
    by_position: Floats = None  # [context]: a further factor


class Features(NamedTuple):
    target: Rows
    part: int  # of each token's features. The first replaces its row, and any other is added


class Gated(NamedTuple):
    gate: Rows  # as wide as the target, or one column for all
    target: Rows
    activation: int


@kernel
def norm_rows(op: Normed, step: Step, task: int, _: Pointer) -> None:
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        _norm_groups(op, row, row)


@kernel
def norm_output_rows(op: Normed, step: Step, task: int, _: Pointer) -> None:
    for row in task_rows(task, step.counts[Count.OUTPUT_ROWS.value]):
        if op.weights:
            _norm_groups(op, step.output_rows[row], row)
        else:
            copy_floats(row_of(op.source, step.output_rows[row]), row_of(op.target, row), op.group)


@kernel
def _norm_groups(op: Normed, source_row: int, row: int) -> None:
    for first in range(0, op.source.width, op.group):
        x = advance(row_of(op.source, source_row), first)
        out = advance(row_of(op.target, row), first)
        rms_norm(x, advance(op.weights, first), op.group, op.epsilon, out)


@kernel
def add_normed_rows(op: Normed, step: Step, task: int, _: Pointer) -> None:
    """The norm is of the whole source row, and the target has only this rank's columns."""
    first, scale = op.first_column, np.float32(op.scale)
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        x, total = row_of(op.source, row), row_of(op.target, row)
        inverse = _inverse_rms(x, op.source.width, op.epsilon)
        end = max(first, min(op.source.width, first + op.target.width))
        whole = end - (end - first) % LANES
        for column in range(first, whole, LANES):
            normed = load(x, column) * splat(inverse) * load(op.weights, column)
            store(total, column - first, load(total, column - first) + normed * splat(scale))
        for column in range(whole, end):
            total[column - first] += x[column] * inverse * op.weights[column] * scale


@kernel
def add_rows(op: Scaled, step: Step, task: int, _: Pointer) -> None:
    scale = np.float32(op.scale)
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        x, total = row_of(op.source, row), row_of(op.target, row)
        for column in range(op.target.width):
            total[column] += x[column] * scale


@kernel
def scale_rows(op: Scaled, step: Step, task: int, _: Pointer) -> None:
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        scale = np.float32(op.scale)
        if op.by_position:
            scale *= op.by_position[step.positions[row]]
        x, out = row_of(op.source, row), row_of(op.target, row)
        for column in range(op.target.width):
            out[column] = x[column] * scale


@kernel
def take_features(op: Features, step: Step, task: int, _: Pointer) -> None:
    width = op.target.width
    for index in task_rows(task, step.counts[Count.IMAGE_ROWS.value]):
        row = row_of(op.target, step.image_rows[2 * index])
        features = advance(floats_at(step.image_rows[2 * index + 1]), op.part * width)
        for column in range(width):
            row[column] = row[column] + features[column] if op.part else features[column]


@kernel
def gate_rows(op: Gated, step: Step, task: int, _: Pointer) -> None:
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        gate, x = row_of(op.gate, row), row_of(op.target, row)
        for index in range(0, op.target.width, LANES):
            raw = splat(gate[0]) if op.gate.width == 1 else load(gate, index)
            gated = load(x, index) * activate(op.activation, raw)
            store_within(x, index, gated, op.target.width)


@kernel
def store_within(row: Pointer, index: int, value: Vector, width: int) -> None:
    """Leaves the columns from `width` on as they are."""
    if index + LANES <= width:
        store(row, index, value)
        return
    for column in range(index, width):
        row[column] = lane(value, column - index)


@kernel
def copy_floats(source: Pointer, target: Pointer, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@kernel
def rms_norm(x: Pointer, weight: Pointer, width: int, epsilon: float, out: Pointer) -> None:
    """Normalises one row or one head. `out` may be `x`."""
    whole, scale = width - width % LANES, _inverse_rms(x, width, epsilon)
    for index in range(0, whole, LANES):
        store(out, index, load(x, index) * splat(scale) * load(weight, index))
    for index in range(whole, width):
        out[index] = x[index] * scale * weight[index]


@kernel
def _inverse_rms(x: Pointer, width: int, epsilon: float) -> np.float32:
    return np.float32(1.0 / np.sqrt(dot(x, x, width) / width + epsilon))


@kernel
def dot(x: Pointer, y: Pointer, width: int) -> np.float32:
    whole, sums = width - width % LANES, splat(0.0)
    for index in range(0, whole, LANES):
        sums = fma(load(x, index), load(y, index), sums)
    total = sum_lanes(sums)
    for index in range(whole, width):
        total += x[index] * y[index]
    return total


@kernel
def activate(activation: int, x: Vector) -> Vector:
    """Each but the sigmoid is x * sigmoid(z), for its own z."""
    z = x
    if activation == Activation.GELU_TANH:  # twice the argument of its tanh
        z = x * fma(x * x, splat(0.07135481627260025), splat(1.5957691216057308))
    elif activation == Activation.CLAMPED_SWIGLU:
        z = x * splat(1.702)
    elif activation == Activation.SIGMOID:
        x = splat(1.0)
    return x / (splat(1.0) + exp(splat(0.0) - z))


@kernel
def gated(activation: int, limit: float, gate: Vector, up: Vector) -> Vector:
    if activation == Activation.CLAMPED_SWIGLU:
        high, low = splat(limit), splat(-limit)
        gate = if_less(high, gate, high, gate)
        up = if_less(high, up, high, if_less(up, low, low, up)) + splat(1.0)
    return activate(activation, gate) * up


@kernel
def soft_capped(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    return splat(cap) - splat(2 * cap) / (exp(x * splat(2 / cap)) + splat(1.0))

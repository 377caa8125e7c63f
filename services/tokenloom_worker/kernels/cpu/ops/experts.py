"""A mixture of experts: rows are sorted by expert, so that a step reads each chosen expert once.

A row's outputs are summed in the order of its own choices, whatever the other rows chose.
"""

from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.ops.linear import TASK_ROWS
from tokenloom_worker.kernels.cpu.ops.rows import activate, copy_floats
from tokenloom_worker.kernels.cpu.program import Count, Rows, Step, row_of, task_rows
from tokenloom_worker.kernels.cpu.structs import Floats, Ints
from tokenloom_worker.kernels.cpu.vector import (
    LANES,
    Pointer,
    advance,
    exp,
    fma,
    load,
    splat,
    store,
)
from tokenloom_worker.kernels.interface import Activation

_LOWEST = np.finfo(np.float32).min


class Choices(NamedTuple):
    """Layers share these arrays."""

    experts: int
    chosen: int  # by each row
    indices: Ints  # [rows, chosen]: of the experts, best first
    weights: Floats  # [rows, chosen]
    places: Ints  # [rows, chosen]: among the sorted rows
    batches: Ints  # see Product.batches
    ends: Ints  # [experts]: for the sort

    @classmethod
    def allocate(cls, experts: int, chosen: int, rows: int) -> "Choices":
        indices, places = np.zeros((2, rows * chosen), np.int64)
        batches = np.zeros((experts + rows * chosen // TASK_ROWS, 3), np.int64)
        weights, ends = np.zeros(rows * chosen, np.float32), np.zeros(experts, np.int64)
        return cls(experts, chosen, indices, weights, places, batches, ends)


class Routed(NamedTuple):
    """See interface.Routing."""

    scores: Rows  # are overwritten
    choices: Choices
    sigmoid: int
    normalize: int
    scale: float
    groups: int
    open_groups: int
    choice_bias: Floats
    expert_scales: Floats


class Sorted(NamedTuple):
    choices: Choices
    counted: int  # where the number of batches goes


class Moved(NamedTuple):
    source: Rows
    target: Rows
    choices: Choices


def routing_scratch_floats(experts: int) -> int:
    return 3 * experts + LANES


@kernel
def choose_experts(op: Routed, step: Step, task: int, scratch: Pointer) -> None:
    experts, chosen = op.choices.experts, op.choices.chosen
    merits, shares = scratch, advance(scratch, 2 * experts)
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        scores = row_of(op.scores, row)
        total = _shares(scores, experts, op.sigmoid, shares)
        for expert in range(experts):
            merit = shares[expert] if op.sigmoid else scores[expert]
            merit += op.choice_bias[expert] if op.choice_bias else np.float32(0)
            merits[expert] = merit if merit > _LOWEST else _LOWEST  # a NaN row still chooses
        if op.open_groups < op.groups:
            _close_groups(merits, experts, op.groups, op.open_groups, advance(scratch, experts))
        indices = advance(op.choices.indices, row * chosen)
        weights, taken = advance(op.choices.weights, row * chosen), np.float32(1e-20)
        for choice in range(chosen):
            indices[choice] = best = _highest(merits, experts)
            merits[best] = -np.inf
            taken += shares[best]
        factor = np.float32(op.scale) / (taken if op.normalize else total)
        for choice in range(chosen):
            own = op.expert_scales[indices[choice]] if op.expert_scales else np.float32(1)
            weights[choice] = shares[indices[choice]] * factor * own


@kernel
def _shares(scores: Pointer, experts: int, sigmoid: int, out: Pointer) -> np.float32:
    """Writes the sigmoids, or softmax's numerators. Returns what they are to be divided by."""
    top, total = splat(scores[_highest(scores, experts)]), np.float32(0)
    for index in range(0, experts, LANES):
        x = load(scores, index)
        store(out, index, activate(Activation.SIGMOID.value, x) if sigmoid else exp(x - top))
    for expert in range(experts):
        total += out[expert]
    return np.float32(1) if sigmoid else total


@kernel
def _close_groups(merits: Pointer, experts: int, groups: int, kept: int, sums: Pointer) -> None:
    size = experts // groups
    for group in range(groups):
        best = second = np.float32(-np.inf)
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        sums[group] = max(best + second, _LOWEST)
    for _ in range(kept):
        sums[_highest(sums, groups)] = -np.inf
    for expert in range(experts):
        if sums[expert // size] > -np.inf:
            merits[expert] = -np.inf


@kernel
def _highest(values: Pointer, count: int) -> int:
    """The first of equals."""
    best, top = 0, values[0]
    for index in range(1, count):
        if values[index] > top:
            best, top = index, values[index]
    return best


@kernel
def sort_by_expert(op: Sorted, step: Step, _task: int, _: Pointer) -> None:
    """A counting sort, which also cuts each expert's rows into batches."""
    experts, chosen, indices, _weights, places, batches, ends = op.choices
    pairs = step.counts[Count.TOKENS.value] * chosen
    for expert in range(experts):
        ends[expert] = 0
    for pair in range(pairs):
        ends[indices[pair]] += 1
    first = count = 0
    for expert in range(experts):
        rows, ends[expert] = ends[expert], first
        parts = (rows + TASK_ROWS - 1) // TASK_ROWS
        for part in range(parts):
            size = rows * (part + 1) // parts - rows * part // parts
            batches[3 * count], batches[3 * count + 1], batches[3 * count + 2] = expert, first, size
            first, count = first + size, count + 1
    for pair in range(pairs):
        places[pair] = ends[indices[pair]]
        ends[indices[pair]] += 1
    step.counts[op.counted] = count


@kernel
def scatter_rows(op: Moved, step: Step, task: int, _: Pointer) -> None:
    """Copies the padding too. int8 reads it, and an earlier step may have left a NaN there."""
    chosen = op.choices.chosen
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        for pair in range(row * chosen, (row + 1) * chosen):
            target = row_of(op.target, op.choices.places[pair])
            copy_floats(row_of(op.source, row), target, op.source.stride)


@kernel
def mix_rows(op: Moved, step: Step, task: int, _: Pointer) -> None:
    chosen = op.choices.chosen
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        for index in range(0, op.target.width, LANES):
            total = splat(0.0)
            for pair in range(row * chosen, (row + 1) * chosen):
                output = load(row_of(op.source, op.choices.places[pair]), index)
                total = fma(output, splat(op.choices.weights[pair]), total)
            store(row_of(op.target, row), index, total)

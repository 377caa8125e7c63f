"""A query's running softmax, which takes in its scores a run at a time.

A state is [padded_dim] for the weighted sum of values, then a vector of sums of the weights, then a
vector with the highest score so far in every lane. Both sums are relative to that score.
"""

from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.ops.rows import store_within
from tokenloom_worker.kernels.cpu.program import Rows, row_of
from tokenloom_worker.kernels.cpu.vector import (
    LANES,
    Pointer,
    exp,
    fma,
    if_less,
    lane,
    load,
    splat,
    spread_max,
    store,
    sum_lanes,
)

# Stands for no score. Unlike minus infinity, it can be subtracted from itself.
NO_SCORE = -3e38


class Selection(NamedTuple):
    """An indexer's. A row with no more complete groups than `chosen` sees all, and has no mask."""

    masks: Rows = Rows(None, 0, 0)  # for each complete group: 0, or minus infinity
    group: int = 0  # 0 without an indexer
    chosen: int = 0


@kernel
def mask(selection: Selection, row: int, seen: int, scores: Pointer, start: int, end: int) -> None:
    """`scores` are those of the positions from `start`, in a row that sees `seen` positions."""
    groups, masks = seen // selection.group, row_of(selection.masks, row)
    if groups > selection.chosen:
        for position in range(start, min(end, groups * selection.group)):
            scores[position - start] += masks[position // selection.group]


@kernel
def clear(state: Pointer, padded: int, sink: np.float32) -> None:
    for index in range(0, padded + LANES, LANES):
        store(state, index, splat(0.0))
    store(state, padded + LANES, splat(sink))


@kernel
def take_scores(state: Pointer, padded: int, scores: Pointer, width: int) -> None:
    """Turns the scores into weights. The caller then adds the weighted values to the state."""
    tops = before = load(state, padded + LANES)
    for index in range(0, width, LANES):
        tops = if_less(tops, load(scores, index), load(scores, index), tops)
    top = spread_max(tops)
    if lane(top, 0) > lane(before, 0):
        factor = exp(before - top)
        for index in range(0, padded + LANES, LANES):
            store(state, index, load(state, index) * factor)
        store(state, padded + LANES, top)
    sums = load(state, padded)
    for index in range(0, width, LANES):
        weights = exp(load(scores, index) - top)
        store(scores, index, weights)
        sums = sums + weights
    store(state, padded, sums)


@kernel
def merge(state: Pointer, later: Pointer, padded: int) -> None:
    """Merging with a state that has taken no scores changes no bit of the other."""
    own_top, later_top = load(state, padded + LANES), load(later, padded + LANES)
    top = if_less(own_top, later_top, later_top, own_top)
    own_factor, later_factor = exp(own_top - top), exp(later_top - top)
    for index in range(0, padded + LANES, LANES):
        store(state, index, fma(load(later, index), later_factor, load(state, index) * own_factor))
    store(state, padded + LANES, top)


@kernel
def finish(state: Pointer, padded: int, sink: np.float32, target: Pointer, dim: int) -> None:
    total = sum_lanes(load(state, padded))
    if sink > np.float32(NO_SCORE):
        total += lane(exp(splat(sink) - load(state, padded + LANES)), 0)
    for index in range(0, padded, LANES):
        store_within(target, index, load(state, index) / splat(total), dim)

"""An indexer, which chooses the groups of earlier tokens that each row may attend to.

In a block, a layer's heads are followed by the indexer's keys, always in float32. They are
[BLOCK_TOKENS, dim] as projected, and then [groups in a block, dim], each the normed and rotated
mean of its tokens' keys.
"""

from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.formats import tag_of
from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.ops.attention.heads import Heads, block_table, cached_head
from tokenloom_worker.kernels.cpu.ops.attention.rope import rotate
from tokenloom_worker.kernels.cpu.ops.attention.softmax import Selection
from tokenloom_worker.kernels.cpu.ops.rows import copy_floats, rms_norm
from tokenloom_worker.kernels.cpu.program import Count, Rows, Step, row_of, task_rows
from tokenloom_worker.kernels.cpu.structs import Floats
from tokenloom_worker.kernels.cpu.tiles import multiply_add
from tokenloom_worker.kernels.cpu.vector import (
    LANES,
    Pointer,
    advance,
    if_less,
    load,
    splat,
    store,
    sum_lanes,
)
from tokenloom_worker.kernels.formats import WeightFormat

_FLOAT32 = tag_of(WeightFormat.FLOAT32)


class Index(NamedTuple):
    source: Rows  # every head's normed query, then the one key
    heads: Heads
    selection: Selection
    dim: int
    rotations: Floats
    pairs: int
    key_weights: Floats
    epsilon: float

    @property
    def scratch_floats(self) -> int:
        return LANES * (self.dim + LANES)


@kernel
def _keys(op: Index, step: Step, row: int, position: int) -> Pointer:
    block = block_table(op.heads, step, row)[position // LANES]
    return cached_head(op.heads, block, op.heads.kv_heads)


@kernel
def cache_keys(op: Index, step: Step, task: int, _: Pointer) -> None:
    """Also rotates the queries."""
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        x, position, queries = row_of(op.source, row), step.positions[row], op.source.width - op.dim
        cos = advance(op.rotations, step.rotation_rows[row] * 2 * op.pairs)
        for first in range(0, queries, op.dim):
            rotate(advance(x, first), cos, op.pairs)
        key = advance(_keys(op, step, row, position), position % LANES * op.dim)
        copy_floats(advance(x, queries), key, op.dim)


@kernel
def pool_keys(op: Index, step: Step, task: int, _: Pointer) -> None:
    """The row that completes a group makes the group's key."""
    group = op.selection.group
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        position = step.positions[row]
        if (position + 1) % group:
            continue
        keys, first = _keys(op, step, row, position), position % LANES + 1 - group
        pooled = advance(keys, (LANES + first // group) * op.dim)
        for index in range(op.dim):
            total = np.float32(0)
            for token in range(first, first + group):
                total += keys[token * op.dim + index]
            pooled[index] = total / np.float32(group)
        rms_norm(pooled, op.key_weights, op.dim, op.epsilon, pooled)
        at_its_start = (step.rotation_rows[row] + 1 - group) * 2 * op.pairs
        rotate(pooled, advance(op.rotations, at_its_start), op.pairs)


@kernel
def select(op: Index, step: Step, row: int, scratch: Pointer) -> None:
    """A group's score is the sum over heads of max(0, query . key)."""
    groups = (step.positions[row] + 1) // op.selection.group
    if groups <= op.selection.chosen:
        return
    dim, heads, per_block = op.dim, op.source.width // op.dim - 1, LANES // op.selection.group
    scores, panel, products = (
        row_of(op.selection.masks, row),
        scratch,
        advance(scratch, dim * LANES),
    )
    for index in range(groups):
        scores[index] = 0
    zero = splat(0.0)
    for first_head in range(0, heads, LANES):
        queries = advance(row_of(op.source, row), first_head * dim)
        for index in range(dim):
            store(panel, index * LANES, zero)
            for head in range(min(LANES, heads - first_head)):
                panel[index * LANES + head] = queries[head * dim + index]
        for first in range(0, groups, per_block):
            count = min(per_block, groups - first)
            keys = advance(_keys(op, step, row, first * op.selection.group), LANES * dim)
            for index in range(count):
                store(products, index * LANES, zero)
            multiply_add(_FLOAT32, keys, dim, count, panel, 0, 1, dim, products, LANES, panel)
            for index in range(count):
                product = load(products, index * LANES)
                scores[first + index] += sum_lanes(if_less(zero, product, product, zero))
    _mask_all_but_the_highest(scores, groups, op.selection.chosen)


@kernel
def _mask_all_but_the_highest(scores: Pointer, count: int, chosen: int) -> None:
    """Of equal scores, the earlier stay. None is negative, so scores are ordered as their bits."""
    least = 0
    for bit in range(30, -1, -1):
        if _reaching(scores, count, least | 1 << bit) >= chosen:
            least |= 1 << bit
    equals = chosen - _reaching(scores, count, least + 1)
    for index in range(count):
        bits = np.float32(scores[index]).view(np.int32)
        scores[index] = 0 if bits > least or (bits == least and equals > 0) else -np.inf
        equals -= bits == least


@kernel
def _reaching(scores: Pointer, count: int, bits: int) -> int:
    total = 0
    for index in range(count):
        total += int(np.float32(scores[index]).view(np.int32) >= bits)
    return total

"""RoPE, the cache write and paged attention. cache.py has the cache's layout.

Prefill and decoding are the same code. A block is one vector wide, so a position always falls in
the same lane, and a position that a row may not see adds an exact zero to its sums. The rows of a
span read a block that they share once, whether they are one prompt's or several sequences'.
"""

from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.formats import tag_of
from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.ops.rows import rms_norm, soft_capped, store_within
from tokenloom_worker.kernels.cpu.program import Count, Rows, Step, row_of, task_rows
from tokenloom_worker.kernels.cpu.structs import Floats, Ints
from tokenloom_worker.kernels.cpu.tiles import multiply_add
from tokenloom_worker.kernels.cpu.vector import (
    LANES,
    Pointer,
    advance,
    exp,
    floats_at,
    if_less,
    lane,
    load,
    max_lanes,
    splat,
    store,
    sum_lanes,
)
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kv_cache import BLOCK_TOKENS

assert BLOCK_TOKENS == LANES
CACHED = tag_of(WeightFormat.FLOAT32)
_SPAN_QUERIES = 24


class Heads(NamedTuple):
    """A layer's shapes, and its place in the cache."""

    query_heads: int
    kv_heads: int
    head_dim: int
    padded_dim: int
    window: int
    in_window_pool: int
    pool: Ints  # [1]: the pool's address
    block_floats: int
    offset: int  # of the layer within a block

    @property
    def span_tokens(self) -> int:
        """How many tokens attend together, so that their queries share each read of the cache."""
        return max(1, _SPAN_QUERIES // (self.query_heads // self.kv_heads))

    def scratch_floats(self, positions: int) -> int:
        queries = self.span_tokens * (self.query_heads // self.kv_heads)
        return queries * (2 * self.padded_dim + positions + LANES + 1)


class Rotated(NamedTuple):
    qkv: Rows
    heads: Heads
    kv_heads: int  # 0 in a layer that reads another's cache
    rotations: Floats
    pairs: int  # of a head's first values, which are rotated
    query_weights: Floats
    key_weights: Floats
    epsilon: float


class Selection(NamedTuple):
    """An indexer's. A row with no more complete groups than `chosen` sees all, and has no mask."""

    masks: Rows = Rows(None, 0, 0)  # for each complete group: 0, or minus infinity
    group: int = 0  # 0 without an indexer
    chosen: int = 0


class Attention(NamedTuple):
    source: Rows
    target: Rows
    heads: Heads
    scale: float
    softcap: float
    sinks: Floats
    selection: Selection


@kernel
def block_table(heads: Heads, step: Step, row: int) -> Pointer:
    return advance(step.window_blocks if heads.in_window_pool else step.blocks, step.tables[row])


@kernel
def cached_head(heads: Heads, block: int, kv_head: int) -> Pointer:
    within_block = heads.offset + kv_head * (heads.head_dim + heads.padded_dim) * LANES
    return advance(floats_at(heads.pool[0]), block * heads.block_floats + within_block)


@kernel
def rotate_and_cache(op: Rotated, step: Step, task: int, _: Pointer) -> None:
    heads, dim = op.heads, op.heads.head_dim
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        qkv, position = row_of(op.qkv, row), step.positions[row]
        cos = advance(op.rotations, step.rotation_rows[row] * 2 * op.pairs)
        for index in range(heads.query_heads + op.kv_heads):
            head = advance(qkv, index * dim)
            if op.query_weights:
                weight = op.query_weights if index < heads.query_heads else op.key_weights
                rms_norm(head, weight, dim, op.epsilon, head)
            rotate(head, cos, op.pairs)

        block, slot = block_table(heads, step, row)[position // LANES], position % LANES
        for kv_head in range(op.kv_heads):
            key = advance(qkv, (heads.query_heads + kv_head) * dim)
            value = advance(key, heads.kv_heads * dim)
            keys = cached_head(heads, block, kv_head)
            values = advance(keys, dim * LANES)
            for i in range(dim):
                keys[i * LANES + slot] = key[i]
            for i in range(0, dim, LANES):
                own = advance(values, (i + slot) * LANES)
                store_within(own, 0, load(value, i), dim - i)


@kernel
def rotate(head: Pointer, cos: Pointer, pairs: int) -> None:
    """The sines follow the cosines."""
    sin = advance(cos, pairs)
    whole = pairs - pairs % LANES
    for i in range(0, whole, LANES):
        lows, highs = load(head, i), load(head, pairs + i)
        store(head, i, lows * load(cos, i) - highs * load(sin, i))
        store(head, pairs + i, highs * load(cos, i) + lows * load(sin, i))
    for i in range(whole, pairs):
        low, high = head[i], head[pairs + i]
        head[i] = low * cos[i] - high * sin[i]
        head[pairs + i] = high * cos[i] + low * sin[i]


@kernel
def attend(op: Attention, step: Step, task: int, scratch: Pointer) -> None:
    """The queries of one span that share one KV head."""
    heads = op.heads
    kv_head, span = divmod(task, step.counts[Count.SPANS.value])
    first_row, end_row = step.spans[span], step.spans[span + 1]
    dim, padded, group = heads.head_dim, heads.padded_dim, heads.query_heads // heads.kv_heads
    count, lowest, end = (end_row - first_row) * group, step.positions[first_row], 0
    for row in range(first_row, end_row):
        lowest, end = min(lowest, step.positions[row]), max(end, step.positions[row] + 1)
    # Scores cover whole blocks, from `base`, the start of the first one in any query's window.
    base = max(0, lowest + 1 - heads.window) // LANES * LANES
    width = _whole_blocks(end - base)

    queries = scratch  # [count, padded]
    mixed = advance(queries, count * padded)  # [count, padded]
    scores = advance(mixed, count * padded)  # [count, width]
    totals = advance(scores, count * width)  # [count]
    for index in range(0, count * (padded + width), LANES):
        store(mixed, index, splat(0.0))
    scale = np.float32(op.scale)
    for query in range(count):
        row, head = first_row + query // group, kv_head * group + query % group
        source = advance(row_of(op.source, row), head * dim)
        for i in range(dim):
            queries[query * padded + i] = source[i] * scale

    for start in range(base, end, LANES):  # scores = queries @ keys
        row = first_row
        while row < end_row:
            rows, depth, keys, later = _readers(heads, step, kv_head, start, row, end_row)
            query, row = (row - first_row) * group, row + rows
            if depth > 0:
                x = advance(queries, query * padded)
                out = advance(scores, query * width + start - base)
                multiply_add(CACHED, x, padded, rows * group, keys, 0, 1, dim, out, width, later)
    for query in range(count):
        seen = step.positions[first_row + query // group] + 1 - base
        own = advance(scores, query * width)
        for index in range(0, seen if op.softcap else 0, LANES):
            store(own, index, soft_capped(load(own, index), op.softcap))
        if op.selection.group:
            _mask(op.selection, first_row + query // group, own, seen)
        sink = op.sinks[kv_head * group + query % group] if op.sinks else np.float32(-np.inf)
        totals[query] = _exponentiate(own, seen - heads.window, seen, sink)
    for start in range(base, end, LANES):  # mixed = scores @ values
        row = first_row
        while row < end_row:
            rows, depth, keys, later = _readers(heads, step, kv_head, start, row, end_row)
            query, row = (row - first_row) * group, row + rows
            if depth > 0:
                x = advance(scores, query * width + start - base)
                out = advance(mixed, query * padded)
                values, later = advance(keys, dim * LANES), advance(later, dim * LANES)
                stride, panels = LANES * LANES, padded // LANES
                multiply_add(
                    CACHED,
                    x,
                    width,
                    rows * group,
                    values,
                    stride,
                    panels,
                    depth,
                    out,
                    padded,
                    later,
                )

    for query in range(count):
        row, head = first_row + query // group, kv_head * group + query % group
        target = advance(row_of(op.target, row), head * dim)
        for i in range(dim):
            target[i] = mixed[query * padded + i] / totals[query]


@kernel
def _readers(
    heads: Heads, step: Step, kv_head: int, start: int, row: int, end_row: int
) -> tuple[int, int, Pointer, Pointer]:
    """The run of rows, from `row`, that see the same block at position `start`.

    Returns their number; how many slots they have filled, for later ones hold a previous owner's
    values; the block's keys; and those of the block that follows it.
    """
    last_position, index = step.positions[row], start // LANES
    blind = start + LANES - 1 + heads.window  # from this position on, the block may have been freed
    if not start <= last_position < blind:
        return 1, 0, floats_at(0), floats_at(0)
    table = block_table(heads, step, row)
    block, following = table[index], table[min(index + 1, last_position // LANES)]
    end = row + 1
    while (
        end < end_row
        and start <= step.positions[end] < blind
        and block_table(heads, step, end)[index] == block
    ):
        last_position, end = max(last_position, step.positions[end]), end + 1
    keys, later = cached_head(heads, block, kv_head), cached_head(heads, following, kv_head)
    return end - row, min(LANES, last_position + 1 - start), keys, later


@kernel
def _mask(selection: Selection, row: int, scores: Pointer, seen: int) -> None:
    """A layer with an indexer has no window, so its scores begin at position 0."""
    groups, mask = seen // selection.group, row_of(selection.masks, row)
    for index in range(groups if groups > selection.chosen else 0):
        for position in range(index * selection.group, (index + 1) * selection.group):
            scores[position] += mask[index]


@kernel
def _whole_blocks(positions: int) -> int:
    return (positions + LANES - 1) // LANES * LANES


@kernel
def _exponentiate(scores: Pointer, start: int, end: int, sink: np.float32) -> np.float32:
    """Turns scores[start:end] into softmax's numerators, the rest into 0. Returns the divisor."""
    width = _whole_blocks(end)
    for index in range(start):
        scores[index] = -np.inf
    for index in range(end, width):
        scores[index] = -np.inf
    tops = splat(sink)
    for index in range(0, width, LANES):
        tops = if_less(tops, load(scores, index), load(scores, index), tops)
    top, sums = splat(max_lanes(tops)), splat(0.0)
    for index in range(0, width, LANES):
        numerators = exp(load(scores, index) - top)
        store(scores, index, numerators)
        sums = sums + numerators
    return sum_lanes(sums) + np.float32(lane(exp(splat(sink) - top), 0))

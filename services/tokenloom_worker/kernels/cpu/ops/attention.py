"""Paged attention: scores, their softmax, and the mixture of values.

Prefill and decoding are the same code. A block is one vector wide, so a position always falls in
the same lane, and a position that a row may not see adds an exact zero to its sums. The rows of a
span read a block that they share once, whether they are one prompt's or several sequences'.

A task is one span and one KV head. Where that would leave threads idle, a span is split: its scores
by position, and then its mixture by dimension. Neither cuts a sum, so the bits stay the same.
"""

from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.ops.attention_tiles import (
    STRETCH_BLOCKS,
    Run,
    Upcoming,
    mix,
    score,
)
from tokenloom_worker.kernels.cpu.ops.heads import Heads, block_table
from tokenloom_worker.kernels.cpu.ops.rows import soft_capped, store_within
from tokenloom_worker.kernels.cpu.program import Count, Rows, Step, row_of
from tokenloom_worker.kernels.cpu.structs import Floats
from tokenloom_worker.kernels.cpu.vector import (
    LANES,
    Pointer,
    advance,
    as_ints,
    exp,
    if_less,
    lane,
    load,
    max_lanes,
    splat,
    store,
    sum_lanes,
)

_STRETCH = STRETCH_BLOCKS * LANES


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
    scores: Rows  # of split spans: [rows * query_heads, positions], by span and then KV head


class _Span(NamedTuple):
    """A task's rows. Their scores cover whole blocks, from `base`."""

    kv_head: int
    first_row: int
    end_row: int
    group: int  # queries in a row
    base: int
    width: int
    part: int
    parts: int


@kernel
def score_part(op: Attention, step: Step, task: int, scratch: Pointer) -> None:
    """One part of a split span's positions."""
    span = _span_of(op.heads, step, task)
    blocks = _part_of(span, span.width // LANES)
    offsets = range(blocks.start * LANES, blocks.stop * LANES, _STRETCH)
    _score(op, step, span, offsets, scratch, _shared_scores(op, span), op.scores.stride)


@kernel
def attend(op: Attention, step: Step, task: int, scratch: Pointer) -> None:
    heads, span = op.heads, _span_of(op.heads, step, task)
    dim, padded, group = heads.head_dim, heads.padded_dim, span.group
    count, offsets = (span.end_row - span.first_row) * group, range(0, span.width, _STRETCH)
    stride = span.width | LANES  # odd, so that a tile's rows do not compete for a set of the cache
    mixed = advance(scratch, LANES + count * padded)  # [count, padded], after what _score uses
    weights = advance(mixed, count * padded)  # [count, stride]
    totals = advance(weights, count * stride)  # [count]

    if span.parts == 1:
        _score(op, step, span, offsets, scratch, weights, stride)
    for query in range(count):
        row, own = span.first_row + query // group, advance(weights, query * stride)
        if span.parts > 1:
            scores = advance(_shared_scores(op, span), query * op.scores.stride)
            for index in range(0, span.width, LANES):
                store(own, index, load(scores, index))
        totals[query] = _softmax(op, step, span, row, span.kv_head * group + query % group, own)

    panels = _part_of(span, padded // LANES)
    for index in range(0, count * padded, LANES):
        store(mixed, index, splat(0.0))
    for offset in offsets:
        row = span.first_row
        while row < span.end_row:
            run = _run_from(heads, step, span, row, offset, offsets.stop)
            query, row = (row - span.first_row) * group, row + run.queries // group
            if run.start < run.end:
                own = advance(weights, query * stride + run.start - span.base)
                upcoming = Upcoming(
                    run.start + _STRETCH, dim + panels.start * LANES, as_ints(scratch)
                )
                mix(heads, run, own, stride, advance(mixed, query * padded), panels, upcoming)

    for query in range(count):
        row, head = span.first_row + query // group, span.kv_head * group + query % group
        target, total = advance(row_of(op.target, row), head * dim), splat(totals[query])
        for index in range(panels.start * LANES, panels.stop * LANES, LANES):
            store_within(target, index, load(mixed, query * padded + index) / total, dim)


@kernel
def _span_of(heads: Heads, step: Step, task: int) -> _Span:
    spans, slices = step.counts[Count.SPANS.value], step.counts[Count.SPAN_SLICES.value]
    kv_head, own = divmod(task, slices)
    span, part = divmod(own, slices // spans)
    first_row, end_row = step.spans[span], step.spans[span + 1]
    lowest, end = step.positions[first_row], 0
    for row in range(first_row, end_row):
        lowest, end = min(lowest, step.positions[row]), max(end, step.positions[row] + 1)
    base, group = _window_start(heads, lowest), heads.query_heads // heads.kv_heads
    width = _whole_blocks(end - base)
    return _Span(kv_head, first_row, end_row, group, base, width, part, slices // spans)


@kernel
def _part_of(span: _Span, count: int) -> range:
    return range(count * span.part // span.parts, count * (span.part + 1) // span.parts)


@kernel
def _shared_scores(op: Attention, span: _Span) -> Pointer:
    queries = (span.end_row - span.first_row) * span.group
    return row_of(op.scores, span.first_row * op.heads.query_heads + span.kv_head * queries)


@kernel
def _score(
    op: Attention,
    step: Step,
    span: _Span,
    offsets: range,
    scratch: Pointer,
    scores: Pointer,
    stride: int,
) -> None:
    """Fills `scores` at the offsets from the span's base."""
    queries = advance(scratch, LANES)  # [count, padded], after the offsets to prefetch
    heads, group, scale = op.heads, span.group, np.float32(op.scale)
    for query in range((span.end_row - span.first_row) * group):
        row, head = span.first_row + query // group, span.kv_head * group + query % group
        source = advance(row_of(op.source, row), head * heads.head_dim)
        for index in range(0, heads.head_dim, LANES):
            store(queries, query * heads.padded_dim + index, load(source, index) * splat(scale))
    for offset in offsets:
        row = span.first_row
        while row < span.end_row:
            run = _run_from(heads, step, span, row, offset, offsets.stop)
            query, row = (row - span.first_row) * group, row + run.queries // group
            if run.start < run.end:
                own = advance(scores, query * stride + run.start - span.base)
                upcoming = Upcoming(run.start + _STRETCH, 0, as_ints(scratch))
                if upcoming.start > run.last_block * LANES:  # the first values come next
                    first = _window_start(heads, step.positions[row - 1])
                    upcoming = Upcoming(first, heads.head_dim, upcoming.offsets)
                score(heads, run, advance(queries, query * heads.padded_dim), own, stride, upcoming)


@kernel
def _run_from(heads: Heads, step: Step, span: _Span, row: int, offset: int, limit: int) -> Run:
    """The rows, from `row`, that see the same blocks in the stretch at `offset`."""
    start, end = span.base + offset, span.base + min(offset + _STRETCH, limit)
    table, last = block_table(heads, step, row), row
    # A block before a row's window may have been freed, unless an earlier row of its chunk sees it.
    while last + 1 < span.end_row and step.tables[last + 1] == step.tables[row]:
        last += 1
    seen_end = min(end, step.positions[last] + 1)
    seen_start = max(start, _window_start(heads, step.positions[row]))
    last_block = step.positions[last] // LANES
    whole = seen_start == start and seen_end == end
    while whole and last + 1 < span.end_row and _shares(heads, step, last + 1, table, start, end):
        last += 1
    return Run((last + 1 - row) * span.group, table, span.kv_head, seen_start, seen_end, last_block)


@kernel
def _shares(heads: Heads, step: Step, row: int, table: Pointer, start: int, end: int) -> bool:
    """Whether the row sees all these positions, and in the blocks of `table`."""
    position, own = step.positions[row], block_table(heads, step, row)
    if position + 1 < end or _window_start(heads, position) > start:
        return False
    differing = 0
    for index in range(start // LANES, end // LANES):
        differing += own[index] != table[index]
    return differing == 0


@kernel
def _window_start(heads: Heads, position: int) -> int:
    """Of the first block that a token at this position sees."""
    return max(0, position + 1 - heads.window) // LANES * LANES


@kernel
def _softmax(
    op: Attention, step: Step, span: _Span, row: int, head: int, scores: Pointer
) -> np.float32:
    """Turns the scores that a query sees into numerators, the rest into 0. Returns the divisor."""
    seen = step.positions[row] + 1 - span.base
    for index in range(0, seen if op.softcap else 0, LANES):
        store(scores, index, soft_capped(load(scores, index), op.softcap))
    if op.selection.group:
        _mask(op.selection, row, scores, seen)
    width = _whole_blocks(seen)
    for index in range(seen - op.heads.window):
        scores[index] = -np.inf
    for index in range(seen, width):
        scores[index] = -np.inf
    sink = splat(op.sinks[head] if op.sinks else np.float32(-np.inf))
    tops = sink
    for index in range(0, width, LANES):
        tops = if_less(tops, load(scores, index), load(scores, index), tops)
    top, sums = splat(max_lanes(tops)), splat(0.0)
    for index in range(0, width, LANES):
        numerators = exp(load(scores, index) - top)
        store(scores, index, numerators)
        sums = sums + numerators
    for index in range(width, span.width, LANES):
        store(scores, index, splat(0.0))
    return sum_lanes(sums) + np.float32(lane(exp(sink - top), 0))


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

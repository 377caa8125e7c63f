"""Paged attention. Prefill and decoding are the same code.

A context is cut at fixed positions into parts, and a part into the runs of scores that the softmax
takes at once. A block is one vector wide, so a position always falls in the same lane, and a
position that a row may not see adds an exact zero. So no sum depends on the batch.

A task is one KV head of one span, whose rows read a block that they share once, whether they are
one prompt's or several sequences'. Where that would leave threads idle, each part is a task, and
`merge_parts` follows. Parts are merged in the same order either way.
"""

from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.ops.attention import softmax
from tokenloom_worker.kernels.cpu.ops.attention.heads import Heads, seen_end
from tokenloom_worker.kernels.cpu.ops.attention.spans import (
    STRETCH,
    Span,
    locate_stretch,
    run_from,
    span_of,
    whole_blocks,
)
from tokenloom_worker.kernels.cpu.ops.attention.tiles import Upcoming, mix, score
from tokenloom_worker.kernels.cpu.ops.rows import soft_capped
from tokenloom_worker.kernels.cpu.program import Count, Rows, Step, row_of
from tokenloom_worker.kernels.cpu.structs import Floats
from tokenloom_worker.kernels.cpu.vector import LANES, Pointer, advance, as_ints, load, splat, store


class Attention(NamedTuple):
    source: Rows
    target: Rows
    heads: Heads
    scale: float
    softcap: float
    sinks: Floats
    selection: softmax.Selection
    part_states: Floats  # of split spans: [spans, kv_heads, parts, a span's queries, a state]


@kernel
def attend(op: Attention, step: Step, task: int, scratch: Pointer) -> None:
    heads, tasks = op.heads, step.counts[Count.SPAN_PARTS.value]
    kv_head, own = divmod(task, tasks)
    index, part = divmod(own, tasks // step.counts[Count.SPANS.value])
    span, padded = span_of(heads, step, index, kv_head), heads.padded_dim
    queries = advance(scratch, LANES)  # [queries, padded], after the offsets to prefetch
    states = advance(queries, span.queries * padded)
    totals = advance(states, span.queries * heads.state_floats)
    scores = advance(totals, span.queries * heads.state_floats)
    for query in range(span.queries):
        source = _own(op.source, heads, span, query)
        for i in range(0, padded, LANES):
            store(queries, query * padded + i, load(source, i) * splat(np.float32(op.scale)))

    parts, split = _parts_of(heads, span), step.counts[Count.SPLIT_SPANS.value]
    if split:
        totals = _part_states(op, step, span, part)
        parts = range(max(part, parts.start), min(part + 1, parts.stop))
    for part in parts:
        own_states = totals if part == parts.start else states
        for query in range(span.queries):
            softmax.clear(_state(heads, own_states, query), padded, _sink(op, span, query))
        first = part * heads.part_positions
        for start in range(first, first + heads.part_positions, heads.softmax_positions):
            seen = range(max(start, span.start), min(start + heads.softmax_positions, span.end))
            if seen.start < seen.stop:
                _take_in(op, step, span, seen, scratch, scores, own_states)
        for query in range(0 if part == parts.start else span.queries):
            softmax.merge(_state(heads, totals, query), _state(heads, states, query), padded)
    if not split:
        _finish(op, span, totals)


@kernel
def merge_parts(op: Attention, step: Step, task: int, _: Pointer) -> None:
    heads = op.heads
    kv_head, index = divmod(task, step.counts[Count.SPANS.value])
    span = span_of(heads, step, index, kv_head)
    parts = _parts_of(heads, span)
    totals = _part_states(op, step, span, parts.start)
    for part in range(parts.start + 1, parts.stop):
        states = _part_states(op, step, span, part)
        for query in range(span.queries):
            total, later = _state(heads, totals, query), _state(heads, states, query)
            softmax.merge(total, later, heads.padded_dim)
    _finish(op, span, totals)


@kernel
def _take_in(
    op: Attention,
    step: Step,
    span: Span,
    seen: range,
    scratch: Pointer,
    scores: Pointer,
    states: Pointer,
) -> None:
    """Adds these positions to each query's state."""
    heads, width = op.heads, seen.stop - seen.start
    stride = width | LANES  # odd, so that a tile's rows do not compete for a set of the cache
    for start in range(seen.start, seen.stop, STRETCH):
        query, last = 0, start + STRETCH >= seen.stop
        while query < span.queries:
            run = run_from(heads, step, span, query, start, seen.stop)
            if run.start < run.end:
                upcoming = Upcoming(as_ints(scratch), heads.head_dim if last else 0)
                following = seen.start if last else start + STRETCH
                locate_stretch(heads, step, run.last_row, following, upcoming.offsets)
                queries = advance(scratch, LANES + query * heads.padded_dim)
                own = advance(scores, query * stride + run.start - seen.start)
                score(heads, run, queries, own, stride, upcoming)
            query += run.queries
    for query in range(span.queries):
        own, row = advance(scores, query * stride), span.first_row + query // span.group
        _weigh(op, step, row, seen, own, _state(heads, states, query))
    for start in range(seen.start, seen.stop, STRETCH):
        query, last = 0, start + STRETCH >= seen.stop
        while query < span.queries:
            run = run_from(heads, step, span, query, start, seen.stop)
            if run.start < run.end:
                upcoming = Upcoming(as_ints(scratch), 0 if last else heads.head_dim)
                following = min(start + STRETCH, seen.stop)
                locate_stretch(heads, step, run.last_row, following, upcoming.offsets)
                own = advance(scores, query * stride + run.start - seen.start)
                mix(heads, run, own, stride, _state(heads, states, query), upcoming)
            query += run.queries


@kernel
def _weigh(
    op: Attention, step: Step, row: int, seen: range, scores: Pointer, state: Pointer
) -> None:
    """Turns the scores that the row sees into weights, and the rest into 0."""
    end = seen_end(op.heads, step, row)
    count = max(0, min(end, seen.stop) - seen.start)
    width = whole_blocks(count)
    for index in range(0, width if op.softcap else 0, LANES):
        store(scores, index, soft_capped(load(scores, index), op.softcap))
    if op.selection.group:
        softmax.mask(op.selection, row, end, scores, seen.start, seen.stop)
    for index in range(min(count, step.positions[row] + 1 - op.heads.window - seen.start)):
        scores[index] = -np.inf
    for index in range(count, width):
        scores[index] = -np.inf
    softmax.take_scores(state, op.heads.padded_dim, scores, width)
    for index in range(width, seen.stop - seen.start, LANES):
        store(scores, index, splat(0.0))


@kernel
def _finish(op: Attention, span: Span, totals: Pointer) -> None:
    heads = op.heads
    for query in range(span.queries):
        state, target = _state(heads, totals, query), _own(op.target, heads, span, query)
        softmax.finish(state, heads.padded_dim, _sink(op, span, query), target, heads.head_dim)


@kernel
def _parts_of(heads: Heads, span: Span) -> range:
    return range(span.start // heads.part_positions, (span.end - 1) // heads.part_positions + 1)


@kernel
def _part_states(op: Attention, step: Step, span: Span, part: int) -> Pointer:
    parts = step.counts[Count.SPAN_PARTS.value] // step.counts[Count.SPANS.value]
    earlier = span.first_row * op.heads.query_heads + span.kv_head * span.queries
    return _state(op.heads, op.part_states, earlier * parts + part * span.queries)


@kernel
def _state(heads: Heads, states: Pointer, index: int) -> Pointer:
    return advance(states, index * heads.state_floats)


@kernel
def _own(rows: Rows, heads: Heads, span: Span, query: int) -> Pointer:
    """A query's head, in its row."""
    row, head = divmod(query, span.group)
    head += span.kv_head * span.group
    return advance(row_of(rows, span.first_row + row), head * heads.head_dim)


@kernel
def _sink(op: Attention, span: Span, query: int) -> np.float32:
    if not op.sinks:
        return np.float32(softmax.NO_SCORE)
    return np.float32(op.sinks[span.kv_head * span.group + query % span.group])

"""Paged attention. One compiled kernel serves prefill and decoding, so their bits are the same.

Keys are read in tiles at absolute positions, and a tile that a row may not see changes none of its
sums. Every SPLIT positions the sums start afresh, and these parts are then folded in order. So one
program may take all of a context, or only its first parts and leave each later part to another
program. `merge` then goes on folding, with equal results.
"""

import triton
import triton.language as tl

SPLIT = 256
ITEM_FIELDS = 6  # first row, rows, block table, first position, end position, part's row or -1
MERGE_FIELDS = 4  # first row, rows, first part's row, parts


@triton.jit
def attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    items: tl.tensor,
    queues: tl.tensor,
    part_sums: tl.tensor,
    part_stats: tl.tensor,
    out: tl.tensor,
    window: int,
    scale: float,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """A fixed grid works through queues of items, so one CUDA graph serves any mix of chunks."""
    query, d = tl.arange(0, QUERIES), tl.arange(0, LANES)
    kv_head, queue = tl.program_id(0), queues + tl.program_id(1)
    for index in range(tl.load(queue), tl.load(queue + 1)):
        item = items + index * 6
        row, live = tl.load(item) + query // GROUP, query // GROUP < tl.load(item + 1)
        table, end = blocks + tl.load(item + 2), tl.load(item + 4)
        first = tl.maximum(tl.load(item + 3), tl.load(positions + tl.load(item)) + 1 - window)
        column = (kv_head * GROUP + query % GROUP)[:, None] * DIM + d[None, :]
        used = live[:, None] & (d < DIM)[None, :]
        q = tl.load(qkv + row[:, None] * STRIDE + column, used, 0.0)
        position = tl.load(positions + row, live, -1)[:, None]
        top, total, sums = _nothing(QUERIES, LANES)
        for part_start in range(first // SPLIT * SPLIT, end, SPLIT):
            part_top, part_total, part = _nothing(QUERIES, LANES)
            tiles_start = tl.maximum(part_start, first // KEYS * KEYS)
            for start in range(tiles_start, tl.minimum(part_start + SPLIT, end), KEYS):
                t = start + tl.arange(0, KEYS)
                slot = tl.load(table + t // PAGE, t < end, 0).to(tl.int64) * PAGE + t % PAGE
                at = (slot * KV_HEADS + kv_head)[:, None] * DIM + d[None, :]
                written = (t < end)[:, None] & (d < DIM)[None, :]
                k, v = tl.load(keys + at, written, 0.0), tl.load(values + at, written, 0.0)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
                seen = (t[None, :] <= position) & (t[None, :] > position - window)
                scores = tl.where(seen, scores, float("-inf"))
                new_top = tl.maximum(part_top, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(part_top - new_top)
                part_top, part_total = new_top, tl.fma(part_total, decay, tl.sum(weights, 1))
                part = tl.dot(weights.to(v.dtype), v, part * decay[:, None], input_precision="ieee")
            top, total, sums = _fold(top, total, sums, part_top, part_total, part)
        part_row = tl.load(item + 5)
        if part_row < 0:
            tl.store(out + row[:, None] * OUT_STRIDE + column, sums / total[:, None], used)
        else:
            cell = ((part_row + query // GROUP) * KV_HEADS + kv_head) * GROUP + query % GROUP
            tl.store(part_sums + cell[:, None] * LANES + d[None, :], sums, used)
            tl.store(part_stats + 2 * cell, top, live)
            tl.store(part_stats + 2 * cell + 1, total, live)


@triton.jit
def merge(
    merges: tl.tensor,
    merge_count: tl.tensor,
    part_sums: tl.tensor,
    part_stats: tl.tensor,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    query, d = tl.arange(0, QUERIES), tl.arange(0, LANES)
    for task in range(tl.program_id(0), tl.load(merge_count) * KV_HEADS, tl.num_programs(0)):
        span, kv_head = merges + task // KV_HEADS * 4, task % KV_HEADS
        rows, first_row = tl.load(span + 1), tl.load(span + 2)
        row, live = tl.load(span) + query // GROUP, query // GROUP < rows
        used = live[:, None] & (d < DIM)[None, :]
        top, total, sums = _nothing(QUERIES, LANES)
        for index in range(0, tl.load(span + 3)):
            part_row = first_row + index * rows
            cell = ((part_row + query // GROUP) * KV_HEADS + kv_head) * GROUP + query % GROUP
            part = tl.load(part_sums + cell[:, None] * LANES + d[None, :], used, 0.0)
            part_top = tl.load(part_stats + 2 * cell, live, 0.0)
            part_total = tl.load(part_stats + 2 * cell + 1, live, 1.0)
            top, total, sums = _fold(top, total, sums, part_top, part_total, part)
        column = (kv_head * GROUP + query % GROUP)[:, None] * DIM + d[None, :]
        tl.store(out + row[:, None] * OUT_STRIDE + column, sums / total[:, None], used)


@triton.jit
def _nothing(QUERIES: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The top score is finite, so that a row which has seen nothing yet stays free of NaN."""
    top = tl.full((QUERIES,), -1e30, tl.float32)
    return top, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, LANES), tl.float32)


@triton.jit
def _fold(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    part_top: tl.tensor,
    part_total: tl.tensor,
    part: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Folding a part into nothing, or nothing into a part, gives exactly that part."""
    new_top = tl.maximum(top, part_top)
    old, new = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
    return new_top, total * old + part_total * new, sums * old[:, None] + part * new[:, None]

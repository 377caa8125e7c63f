"""Which cached blocks the rows of a span read, and which of its rows can read them together."""

from typing import NamedTuple

from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.ops.attention.heads import Heads, block_table, seen_end
from tokenloom_worker.kernels.cpu.program import Count, Step
from tokenloom_worker.kernels.cpu.vector import LANES, Pointer

# All of a span's queries pass a stretch of blocks before any goes on. Its values should fit in L1.
STRETCH_BLOCKS = 8
STRETCH = STRETCH_BLOCKS * LANES


class Span(NamedTuple):
    """The queries of some rows that share a KV head."""

    kv_head: int
    first_row: int
    end_row: int
    group: int  # queries in a row
    queries: int
    start: int  # the positions of the blocks that any of them sees
    end: int


class Run(NamedTuple):
    """Queries that read the same blocks of a stretch."""

    queries: int
    last_row: int
    table: Pointer
    kv_head: int
    start: int  # the first block's first position
    end: int  # slots from this position on hold a previous owner's values


@kernel
def span_of(heads: Heads, step: Step, index: int, kv_head: int) -> Span:
    first_row, end_row = step.spans[index], step.spans[index + 1]
    lowest, end = step.positions[first_row], 0
    for row in range(first_row, end_row):
        lowest, end = min(lowest, step.positions[row]), max(end, seen_end(heads, step, row))
    start, group = _window_start(heads, lowest), heads.query_heads // heads.kv_heads
    queries = (end_row - first_row) * group
    return Span(kv_head, first_row, end_row, group, queries, start, whole_blocks(end))


@kernel
def run_from(heads: Heads, step: Step, span: Span, query: int, start: int, limit: int) -> Run:
    """The longest run that begins with `query`, in the stretch at `start`."""
    row = last = span.first_row + query // span.group
    table, end = block_table(heads, step, row), min(start + STRETCH, limit)
    # A block before a row's window has not been freed while an earlier row of its chunk sees it.
    while last + 1 < span.end_row and step.tables[last + 1] == step.tables[row]:
        last += 1
    own_start = max(start, _window_start(heads, step.positions[row]))
    own_end = min(end, seen_end(heads, step, last))
    whole = own_start == start and own_end == end
    while whole and last + 1 < span.end_row and _shares(heads, step, last + 1, table, start, end):
        last += 1
    return Run((last + 1 - row) * span.group, last, table, span.kv_head, own_start, own_end)


@kernel
def locate_stretch(heads: Heads, step: Step, row: int, start: int, offsets: Pointer) -> None:
    """Where a stretch's blocks are in the pool. After a row's last comes the next row's first."""
    if start > step.positions[row] and row + 1 < step.counts[Count.TOKENS.value]:
        row += 1
        start = _window_start(heads, step.positions[row])
    table, last = block_table(heads, step, row), step.positions[row] // LANES
    for index in range(STRETCH_BLOCKS):
        offsets[index] = table[min(start // LANES + index, last)] * heads.block_floats


@kernel
def whole_blocks(positions: int) -> int:
    return (positions + LANES - 1) // LANES * LANES


@kernel
def _shares(heads: Heads, step: Step, row: int, table: Pointer, start: int, end: int) -> bool:
    """Whether the row sees all these positions, and in the blocks of `table`."""
    position, own = step.positions[row], block_table(heads, step, row)
    if seen_end(heads, step, row) < end or _window_start(heads, position) > start:
        return False
    differing = 0
    for index in range(start // LANES, end // LANES):
        differing += own[index] != table[index]
    return differing == 0


@kernel
def _window_start(heads: Heads, position: int) -> int:
    """Of the first block that a token at this position sees."""
    return max(0, position + 1 - heads.window) // LANES * LANES

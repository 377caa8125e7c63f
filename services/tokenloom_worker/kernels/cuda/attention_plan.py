"""Shares a step's attention evenly among programs. The plan changes no bit of the result.

A span is a few consecutive rows of one chunk. A context that would overload its program is cut in
two: that program keeps a prefix of whole parts, and the later parts go to other programs one by
one. Only a prefix can stay together, because parts must be folded in order.
"""

import heapq
from typing import NamedTuple

from tokenloom_worker.kernels.cuda.attention import SPLIT

# A program may take this much more than an even share, since cutting a context has a cost too.
_SLACK = 1.125


class Span(NamedTuple):
    end: int  # of its context
    row: int
    rows: int
    table: int  # where its blocks are listed


class AttentionPlan(NamedTuple):
    queues: list[list[int]]  # each program's items, as `attend` reads them
    merges: list[int]  # as `merge` reads them


def plan_attention(spans: list[Span], programs: int, part_rows: int) -> AttentionPlan:
    """`programs` serve each KV head. The buffer of parts has room for `part_rows` rows."""
    plan = AttentionPlan([[] for _ in range(programs)], [])
    loads = [(0, program) for program in range(programs)]  # a heap, by positions to read
    most = int(_SLACK * sum(span.end for span in spans) / programs)

    def give(row: int, rows: int, table: int, first: int, end: int, part_row: int) -> None:
        load, program = loads[0]
        plan.queues[program] += row, rows, table, first, end, part_row
        heapq.heapreplace(loads, (load + end - first, program))

    later_parts, used = [], 0
    for end, row, rows, table in sorted(spans, reverse=True):
        fitting = max(SPLIT, most - loads[0][0])
        room = (part_rows - used) // rows - 1  # for parts after the prefix
        if end <= fitting or room < 1:
            give(row, rows, table, 0, end, -1)
            continue
        starts = range(fitting // SPLIT * SPLIT, end, SPLIT)[-room:]
        give(row, rows, table, 0, starts[0], used)
        plan.merges.extend((row, rows, used, 1 + len(starts)))
        for start in starts:
            used += rows
            later_parts.append((row, rows, table, start, min(start + SPLIT, end), used))
        used += rows
    for part in later_parts:
        give(*part)
    return plan

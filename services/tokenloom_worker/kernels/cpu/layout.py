"""Lays a step's chunks out as rows, and groups the rows into the spans that attend together."""

from collections.abc import Sequence

import numpy as np

from tokenloom_worker.batch import Chunk, blocks_for
from tokenloom_worker.kernels.cpu.attention import span_tokens
from tokenloom_worker.kernels.cpu.program import Heads, Step


def lay_out(chunks: Sequence[Chunk], heads: Heads, threads: int) -> Step:
    columns: tuple[list[int], ...] = ([], [], [], [], [])
    token_ids, positions, tables, blocks, spans = columns
    # Longer spans read the cache less often, but each thread should get two tasks.
    tokens = sum(len(chunk.token_ids) for chunk in chunks)
    longest = min(span_tokens(heads), max(2, tokens * heads.kv_heads // (2 * threads)))
    ends, first_block = [0] * len(chunks), None
    # Sequences with a common prefix become neighbours, and so can share a span.
    for index, chunk in sorted(enumerate(chunks), key=lambda pair: pair[1].blocks[0]):
        assert len(chunk.blocks) >= blocks_for(chunk.end)
        row, count = len(token_ids), len(chunk.token_ids)
        token_ids += chunk.token_ids
        positions += range(chunk.start, chunk.end)
        tables += [len(blocks)] * count
        blocks += chunk.blocks
        ends[index] = row + count
        next_span = spans[-1] + longest if chunk.blocks[0] == first_block else row
        spans += range(next_span, row + count, longest)
        first_block = chunk.blocks[0]
    spans.append(tokens)
    # In the chunks' own order. batch.logit_rows and state_rows know nothing of the sorting.
    placed = list(zip(chunks, ends, strict=True))
    logits = [row for c, end in placed for row in range(end - c.logit_rows, end)]
    states = [r for c, end in placed if c.wants_states for r in range(end - len(c.token_ids), end)]
    arrays = (np.array(column, np.int64) for column in (*columns, logits + states))
    return Step._make((*arrays, len(logits)))

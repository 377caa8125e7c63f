"""Describes a step in one array of int32, whose sections have fixed places for CUDA graphs."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenloom_worker.batch import (
    BLOCK_TOKENS,
    PENDING,
    Chunk,
    blocks_for,
    logit_rows,
    state_rows,
)
from tokenloom_worker.kernels.cuda.attention import ITEM_FIELDS, MERGE_FIELDS, SPLIT
from tokenloom_worker.kernels.cuda.attention_plan import Span, plan_attention

Section = TypeVar("Section")

# In parts of full spans. A decoding row's part takes one row, so these hold a million tokens or so.
_LEAST_PARTS = 256


class Sections(NamedTuple, Generic[Section]):
    rows: Section  # these four are counts
    logit_rows: Section
    output_rows: Section
    merge_count: Section
    token_ids: Section
    positions: Section
    slots: Section
    gathered: Section  # the rows that want logits, then those that want states
    queues: Section  # where each program's items start, and where the last program's end
    items: Section
    merges: Section
    blocks: Section  # last, so that only the used part is sent


class Layout:
    def __init__(self, step_tokens: int, context: int, span_tokens: int, programs: int) -> None:
        """`programs` share the attention of each KV head."""
        self.programs = programs
        self.part_rows = span_tokens * max(_LEAST_PARTS, -(-context // SPLIT))
        self._span_tokens = span_tokens
        sizes = Sections(
            *(1, 1, 1, 1),
            token_ids=step_tokens,
            positions=step_tokens,
            slots=step_tokens,
            gathered=2 * step_tokens,
            queues=programs + 1,
            items=(step_tokens + self.part_rows) * ITEM_FIELDS,
            merges=step_tokens * MERGE_FIELDS,
            blocks=step_tokens * blocks_for(context),
        )
        # On 16 bytes each, since Triton compiles a kernel anew for another alignment.
        *self.starts, self.size = accumulate((size + -size % 4 for size in sizes), initial=0)

    def describe(
        self, chunks: Sequence[Chunk], sampled_at: Mapping[object, int]
    ) -> tuple[Sections[list[int]], NDArray[np.int32]]:
        """`sampled_at` says where on the device each sequence's pending token is."""
        step: Sections[list[int]] = Sections._make([] for _ in Sections._fields)
        spans = []
        for chunk in chunks:
            row, table = len(step.token_ids), len(step.blocks)
            step.token_ids.extend(chunk.token_ids)
            if chunk.token_ids[0] == PENDING:
                step.token_ids[row] = ~sampled_at[chunk.sequence]
            step.positions.extend(positions := range(chunk.start, chunk.end))
            step.slots.extend(
                chunk.blocks[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in positions
            )
            step.blocks.extend(chunk.blocks[: blocks_for(chunk.end)])
            for first in positions[:: self._span_tokens]:
                end = min(first + self._span_tokens, chunk.end)
                spans.append(Span(end, row + first - chunk.start, end - first, table))
        self._plan_attention(spans, step)
        step.gathered.extend(logit_rows(chunks))
        step.logit_rows.append(len(step.gathered))
        step.gathered.extend(state_rows(chunks))
        step.output_rows.append(len(step.gathered))
        step.rows.append(len(step.token_ids))
        flat = np.zeros(self.starts[-1] + len(step.blocks), np.int32)
        for start, section in zip(self.starts, step, strict=True):
            flat[start : start + len(section)] = section
        return step, flat

    def _plan_attention(self, spans: list[Span], step: Sections[list[int]]) -> None:
        queues, merges = plan_attention(spans, self.programs, self.part_rows)
        step.queues.extend(accumulate((len(queue) // ITEM_FIELDS for queue in queues), initial=0))
        step.items.extend(chain.from_iterable(queues))
        step.merges.extend(merges)
        step.merge_count.append(len(merges) // MERGE_FIELDS)

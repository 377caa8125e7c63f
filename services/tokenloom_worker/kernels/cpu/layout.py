"""Lays a step's chunks out as rows, and groups the rows into the spans that attend together."""

from collections.abc import Sequence
from itertools import chain, groupby

import numpy as np

from tokenloom_worker.batch import BLOCK_TOKENS, Chunk, blocks_for
from tokenloom_worker.kernels.cpu.cache import CpuCache
from tokenloom_worker.kernels.cpu.packing import aligned_zeros
from tokenloom_worker.kernels.cpu.program import ADAPTER_ROWS, Count, Step
from tokenloom_worker.kernels.interface import CacheShape, HeadsShape
from tokenloom_worker.kv_cache import MOST_STATE_DRAFT, Pool
from tokenloom_worker.prompt_images import PromptImages

_EVEN_TASKS_PER_THREAD = 3  # with so many, a task more or less hardly matters
_PART_STATES_FLOATS = 2**23


class Layout:
    """Kernels use raw pointers, so a scheduler's bug must stop here and not corrupt memory."""

    def __init__(self, shape: CacheShape, cache: CpuCache, threads: int) -> None:
        self._cache, self._context, self._threads = cache, shape.context, threads
        self._window = cache.spec.window
        self._long_rows = shape.context if shape.long_after else 0
        layers = enumerate(shape.layers)
        heads = [cache.heads(index) for index, layer in layers if isinstance(layer, HeadsShape)]
        self._span_tokens = min((layer.span_tokens for layer in heads), default=1)
        self._kv_heads = min((layer.kv_heads for layer in heads), default=1)
        self._part_positions = min((layer.part_positions for layer in heads), default=shape.context)
        self._most_split_spans = (_EVEN_TASKS_PER_THREAD * threads - 1) // self._kv_heads
        self._row_floats = max((h.query_heads * h.state_floats for h in heads), default=0)
        self.part_states = aligned_zeros(_PART_STATES_FLOATS)
        self.feature_shape = (0, 0)  # what the pass reads for each image token

    def step(self, chunks: Sequence[Chunk], counts: int) -> Step:
        """`counts` is the length of `Step.counts`."""
        columns = Step._make([] for _ in Step._fields)
        # Longer spans read the cache less often, but each thread should get two tasks.
        tokens = sum(len(chunk.token_ids) for chunk in chunks)
        longest = min(self._span_tokens, max(2, tokens * self._kv_heads // (2 * self._threads)))
        ends, first_block, spans = [0] * len(chunks), None, columns.spans
        # Sequences with a common prefix become neighbours, and so can share a span.
        ordered = sorted(enumerate(chunks), key=lambda pair: pair[1].blocks[0])
        if any(chunk.adapter for chunk in chunks):
            ordered.sort(key=lambda pair: _adapter_address(pair[1]))
            _add_adapters([chunk for _, chunk in ordered], columns)
        for index, chunk in ordered:
            row = len(columns.token_ids)
            ends[index] = end = row + len(chunk.token_ids)
            self._add(chunk, columns)
            next_span = spans[-1] + longest if chunk.blocks[0] == first_block else row
            spans += range(next_span, end, longest)
            first_block = chunk.blocks[0]
        spans.append(tokens)
        # In the chunks' own order. batch.logit_rows and state_rows know nothing of the sorting.
        placed, outputs = list(zip(chunks, ends, strict=True)), columns.output_rows
        outputs += (row for c, end in placed for row in range(end - c.logit_rows, end))
        logit_rows = len(outputs)
        outputs += (r for c, e in placed if c.wants_states for r in range(e - len(c.token_ids), e))
        columns.counts.extend([1, tokens, logit_rows, len(outputs), len(chunks)])
        columns.counts.extend(self._attention_counts(len(spans) - 1, columns.positions))
        columns.counts.append(len(columns.adapter_batches) // 2)
        columns.counts.append(len(columns.image_rows) // 2)
        if columns.image_rows:
            _add_coordinates([chunk for _, chunk in ordered], columns)
        columns.counts.extend([0] * (counts - len(Count)))
        step = Step._make(np.array(column, np.int64) for column in columns)
        assert min(columns.coordinates, default=0) >= 0
        assert max(columns.coordinates, default=0) < self._context + self._long_rows
        assert self._cache.has(Pool.FULL, step.blocks)
        assert self._cache.has(Pool.WINDOW, step.window_blocks)
        return step

    def _attention_counts(self, spans: int, positions: list[int]) -> tuple[int, int, int]:
        """A few long spans are split, if whole ones would leave threads idle."""
        uneven = spans <= self._most_split_spans and spans * self._kv_heads % self._threads
        parts = max(positions) // self._part_positions + 1
        fits = len(positions) * parts * self._row_floats <= len(self.part_states)
        if uneven and parts > 1 and fits:
            return spans, spans * parts, spans
        return spans, spans, 0

    def _add(self, chunk: Chunk, columns: Step) -> None:
        needed, count = blocks_for(chunk.end), len(chunk.token_ids)
        assert len(chunk.blocks) >= needed and chunk.end <= self._context
        if self._cache.spec.state_values:
            self._add_slots(chunk, columns)
        shift = self._long_rows * chunk.is_long
        columns.token_ids.extend(chunk.token_ids)
        columns.positions.extend(range(chunk.start, chunk.end))
        columns.rotation_rows.extend(range(chunk.start + shift, chunk.end + shift))
        columns.image_ends.extend(range(chunk.start + 1, chunk.end + 1))
        if chunk.images:
            self._add_images(chunk, chunk.images, columns)
        columns.tables.extend([len(columns.blocks)] * count)
        columns.blocks.extend(chunk.blocks[:needed])
        if self._window:
            own = chunk.blocks if chunk.window_blocks is None else chunk.window_blocks
            assert len(own) >= needed
            unseen = max(0, chunk.start + 1 - self._window) // BLOCK_TOKENS
            columns.window_blocks.extend([0] * unseen)
            columns.window_blocks.extend(own[unseen:needed])

    def _add_images(self, chunk: Chunk, images: PromptImages, columns: Step) -> None:
        """Amends the chunk's rows, which are the last."""
        first_row = len(columns.token_ids) - len(chunk.token_ids)
        if images.coordinates is not None:
            times = [axes[0] for axes in images.coordinates_of(chunk.start, chunk.end)]
            assert min(times) >= 0 and max(times) < self._context
            columns.rotation_rows[first_row:] = times
        for first, features, run in images.rows(chunk.start, chunk.end):
            assert features.shape[1:] == self.feature_shape and features.dtype == np.float32
            assert features.flags.c_contiguous and (run.stop <= chunk.end or not images.both_ways)
            address, stride = features.ctypes.data, features[0].nbytes
            for index in range(len(features)):
                row = first_row + first + index
                columns.token_ids[row] = images.filler_id
                columns.image_rows.extend([row, address + index * stride])
                if images.both_ways:
                    columns.image_ends[row] = run.stop

    def _add_slots(self, chunk: Chunk, columns: Step) -> None:
        slots, row = chunk.slots, len(columns.token_ids)
        used = [slots.source if chunk.start else 0, slots.target, *(s for _, s in slots.saves)]
        assert chunk.drafted <= MOST_STATE_DRAFT and self._cache.has(Pool.STATE, np.array(used))
        assert all(position <= chunk.end - chunk.drafted for position, _ in slots.saves)
        columns.chunks.extend([row, len(chunk.token_ids), chunk.drafted])
        columns.chunks.extend([slots.source, slots.target, len(columns.saves)])
        columns.saves.extend([*(number for pair in slots.saves for number in pair), -1])


def _add_coordinates(chunks: list[Chunk], columns: Step) -> None:
    for chunk in chunks:
        if chunk.images and chunk.images.coordinates is not None:
            axes = chunk.images.coordinates_of(chunk.start, chunk.end)
            columns.coordinates.extend(chain.from_iterable(axes))
        else:
            first = len(columns.coordinates) // 3
            for row in columns.rotation_rows[first : first + len(chunk.token_ids)]:
                columns.coordinates.extend([row] * 3)


def _adapter_address(chunk: Chunk) -> int:
    return chunk.adapter.address if chunk.adapter else 0


def _add_adapters(chunks: list[Chunk], columns: Step) -> None:
    for address, run in groupby(chunks, _adapter_address):
        first = len(columns.adapters)
        columns.adapters.extend(address for chunk in run for _ in chunk.token_ids)
        end = len(columns.adapters)
        for row in range(first, end, ADAPTER_ROWS) if address else ():
            columns.adapter_batches.extend([row, min(ADAPTER_ROWS, end - row)])

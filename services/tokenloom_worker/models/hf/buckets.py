"""Which of a step's chunks share a call of attention, and which cache slots each call touches.

All sizes come from the chunks, which are on the host, so nothing here waits for a card.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from tokenloom_worker.batch import BLOCK_TOKENS, Chunk, blocks_for

_SHORT_KEYS = 256  # padding to this many costs less than another call


@dataclass(frozen=True)
class Bucket:
    """Decoding rows with contexts of like length, or one longer chunk.

    A shorter context is padded with its own last slot. A mask would not hide a NaN in any other.
    """

    rows: slice | torch.Tensor  # among the step's tokens
    queries: torch.Tensor  # their positions, [sequences, queries, 1]
    keys: torch.Tensor  # their positions, [sequences, 1, keys]. Padding lies past every query
    slots: torch.Tensor  # [sequences * keys]
    earlier_keys: int  # of a longer chunk: how many of the keys precede it


@dataclass(frozen=True)
class Layout:
    """A step, for the layers that have one window."""

    new_slots: torch.Tensor  # for each of the step's tokens
    buckets: list[Bucket]


@dataclass(frozen=True)
class _Span:
    """A chunk, and the part of its context that it can see."""

    row: int
    first: int
    start: int
    end: int
    blocks: Sequence[int]  # from the one that holds position `first`

    @property
    def keys(self) -> int:
        return self.end - self.first


def lay_out(
    chunks: Sequence[Chunk], window: int | None, most_keys: int, device: torch.device
) -> Layout:
    """A bucket has at most `most_keys` slots, unless one context alone has more."""
    rows = accumulate((len(chunk.token_ids) for chunk in chunks), initial=0)
    spans = [_span(chunk, row, window) for chunk, row in zip(chunks, rows, strict=False)]
    groups = [[span] for span in spans if span.end - span.start > 1]
    groups += _by_length([span for span in spans if span.end - span.start == 1], most_keys)
    new_slots = [
        span.blocks[position // BLOCK_TOKENS - span.first // BLOCK_TOKENS] * BLOCK_TOKENS
        + position % BLOCK_TOKENS
        for span in spans
        for position in range(span.start, span.end)
    ]
    buckets = [_bucket(sorted(group, key=lambda span: span.row), device) for group in groups]
    return Layout(torch.tensor(new_slots, device=device), buckets)


def _span(chunk: Chunk, row: int, window: int | None) -> _Span:
    first = max(0, chunk.start - window + 1) if window else 0
    blocks = chunk.window_blocks if window and chunk.window_blocks is not None else chunk.blocks
    seen = blocks[first // BLOCK_TOKENS : blocks_for(chunk.end)]
    return _Span(row, first, chunk.start, chunk.end, seen)


def _by_length(spans: list[_Span], most_keys: int) -> Iterator[list[_Span]]:
    """No context beyond _SHORT_KEYS is padded to more than twice its length."""
    group: list[_Span] = []
    for span in sorted(spans, key=lambda span: -span.keys):
        longest = group[0].keys if group else 0
        if longest > max(2 * span.keys, _SHORT_KEYS) or longest * (len(group) + 1) > most_keys:
            yield group
            group = []
        group.append(span)
    if group:
        yield group


def _bucket(spans: list[_Span], device: torch.device) -> Bucket:
    """Only block numbers go to the device. Slots, which are many more, are worked out there."""
    table = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int64)
    for own, span in zip(table, spans, strict=True):
        own[: len(span.blocks)] = span.blocks
    bounds = torch.tensor([(s.row, s.first, s.start, s.end - 1) for s in spans], device=device)
    row, first, start, last = bounds.T[:, :, None]
    # Fused kernels copy a mask whose rows are not aligned.
    width = blocks_for(max(span.keys for span in spans)) * BLOCK_TOKENS
    keys = first + torch.arange(width, device=device)
    read = keys.minimum(last) - first // BLOCK_TOKENS * BLOCK_TOKENS
    blocks = torch.from_numpy(table).to(device).gather(1, read // BLOCK_TOKENS)
    count = spans[0].end - spans[0].start
    adjacent = spans[-1].row - spans[0].row == len(spans) - 1
    return Bucket(
        rows=slice(spans[0].row, spans[-1].row + count) if adjacent else row[:, 0],
        queries=(start + torch.arange(count, device=device))[:, :, None],
        keys=keys[:, None],
        slots=(blocks * BLOCK_TOKENS + read % BLOCK_TOKENS).flatten(),
        earlier_keys=spans[0].start - spans[0].first,
    )

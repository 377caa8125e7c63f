"""Attention in both directions, within each input.

A task's queries lie side by side in the lanes, and the scores have a row for each key. So no key
is masked, and the softmax never sums across lanes.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.encoder.tile import TILE_ROWS, tile_of
from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.program import Rows, Step, row_of
from tokenloom_worker.kernels.cpu.structs import Floats, Ints
from tokenloom_worker.kernels.cpu.vector import (
    HAS_AVX512,
    LANES,
    Pointer,
    advance,
    exp,
    if_less,
    load,
    splat,
    store,
)

SPAN_QUERIES = (2 if HAS_AVX512 else 1) * LANES
HEAD_MULTIPLE = 2 * LANES  # the same on every processor, so that all serve the same models

_tile = tile_of(SPAN_QUERIES // LANES)


class SpanField(IntEnum):
    FIRST_QUERY = 0  # a row
    QUERIES = 1  # at most SPAN_QUERIES
    POSITION = 2  # of the first query, in its input
    FIRST_KEY = 3  # a row
    KEYS = 4


SPAN_FIELDS = len(SpanField)


class Attention(NamedTuple):
    queries: Rows  # the results replace them
    keys_values: Rows
    spans: Ints  # [spans, SPAN_FIELDS]
    heads: int
    # [heads, 2 * reach]: is added to a score, at reach + the query's position - the key's.
    distance_bias: Floats
    reach: int


def scratch_floats(head_dim: int, longest: int) -> int:
    return (2 + head_dim + longest) * SPAN_QUERIES


@kernel
def encoder_attend(op: Attention, step: Step, task: int, scratch: Pointer) -> None:
    """One head, for one span of queries."""
    number, head = divmod(task, op.heads)
    span, head_dim = advance(op.spans, number * SPAN_FIELDS), op.queries.width // op.heads
    count, key_count = span[SpanField.QUERIES.value], span[SpanField.KEYS.value]
    queries = advance(row_of(op.queries, span[SpanField.FIRST_QUERY.value]), head * head_dim)
    keys = advance(row_of(op.keys_values, span[SpanField.FIRST_KEY.value]), head * head_dim)
    values, stride = advance(keys, op.queries.width), op.keys_values.stride
    zeros, inverses = scratch, advance(scratch, SPAN_QUERIES)
    across = advance(inverses, SPAN_QUERIES)  # [head_dim, SPAN_QUERIES]
    scores = advance(across, head_dim * SPAN_QUERIES)  # [keys, SPAN_QUERIES]

    for index in range(0, (2 + head_dim) * SPAN_QUERIES, LANES):
        store(scratch, index, splat(0.0))
    scale = np.float32(1.0 / np.sqrt(head_dim))
    for query in range(count):
        for index in range(head_dim):
            across[index * SPAN_QUERIES + query] = (
                queries[query * op.queries.stride + index] * scale
            )

    bias, slope = zeros, 0
    if op.distance_bias:
        centre = (2 * head + 1) * op.reach + span[SpanField.POSITION.value]
        bias, slope = advance(op.distance_bias, centre), -1
    for key in range(0, key_count, TILE_ROWS):
        left, right = (advance(keys, key * stride), stride, 1), (across, SPAN_QUERIES)
        start = advance(bias, key * slope), slope
        out = advance(scores, key * SPAN_QUERIES), SPAN_QUERIES
        _tile(min(TILE_ROWS, key_count - key), head_dim, left, right, start, out, None)

    for first in range(0, count, LANES):
        _exponentiate(advance(scores, first), key_count, advance(inverses, first))

    passes = (count + TILE_ROWS - 1) // TILE_ROWS
    for column in range(0, head_dim, SPAN_QUERIES):
        for index in range(passes):
            first, end = count * index // passes, count * (index + 1) // passes
            left = advance(scores, first), 1, SPAN_QUERIES
            right = advance(values, column), stride
            out = advance(queries, first * op.queries.stride + column), op.queries.stride
            _tile(end - first, key_count, left, right, (zeros, 0), out, None)
    for query in range(count):
        result = advance(queries, query * op.queries.stride)
        for index in range(0, head_dim, LANES):
            store(result, index, load(result, index) * splat(inverses[query]))


@kernel
def _exponentiate(scores: Pointer, keys: int, inverses: Pointer) -> None:
    """The numerators of LANES queries' softmaxes, in place, and the inverses of their sums."""
    most, total = load(scores, 0), splat(0.0)
    for key in range(1, keys):
        score = load(scores, key * SPAN_QUERIES)
        most = if_less(most, score, score, most)
    for key in range(keys):
        weight = exp(load(scores, key * SPAN_QUERIES) - most)
        store(scores, key * SPAN_QUERIES, weight)
        total = total + weight
    store(inverses, 0, splat(1.0) / total)

"""Attention in both directions, within each input.

A block of queries lies side by side in the lanes, and the scores have a row for each key. So no key
is masked, and the softmax never sums across lanes.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tokenloom_worker.kernels.cpu.encoder.curves import exp2
from tokenloom_worker.kernels.cpu.encoder.tile import TILE_ROWS, prefetch, tile_of
from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.program import Rows, Step, row_of
from tokenloom_worker.kernels.cpu.structs import Floats, Ints
from tokenloom_worker.kernels.cpu.vector import (
    HAS_AVX512,
    LANES,
    Pointer,
    advance,
    if_less,
    load,
    splat,
    store,
)

SPAN_QUERIES = 256
BLOCK = (2 if HAS_AVX512 else 1) * LANES  # queries, and also columns of a head
HEAD_MULTIPLE = 2 * LANES  # the same on every processor, so that all serve the same models
LOG2_E = math.log2(math.e)  # scores are multiplied by this, so that the softmax takes powers of 2
_LEAST_SCORE = -64.0  # below the greatest. Lower ones would only make slow, subnormal products

Strided = tuple[Pointer, int]  # rows, and the floats from one to the next

_tile = tile_of(BLOCK // LANES)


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
    return (2 + head_dim + longest) * BLOCK + 2 * longest * head_dim


@kernel
def encoder_attend(op: Attention, step: Step, task: int, scratch: Pointer) -> None:
    """One head, for one span of queries."""
    number, head = divmod(task, op.heads)
    span, head_dim = advance(op.spans, number * SPAN_FIELDS), op.queries.width // op.heads
    count, length = span[SpanField.QUERIES.value], span[SpanField.KEYS.value]
    zeros, inverses = scratch, advance(scratch, BLOCK)
    across = advance(inverses, BLOCK)  # [head_dim, BLOCK]: the queries
    scores = advance(across, head_dim * BLOCK)  # [length, BLOCK]
    keys = advance(scores, length * BLOCK)  # [head_dim / BLOCK, length, BLOCK], as are the values
    values = advance(keys, length * head_dim)
    for index in range(0, (2 + head_dim) * BLOCK, LANES):
        store(scratch, index, splat(0.0))
    source = advance(row_of(op.keys_values, span[SpanField.FIRST_KEY.value]), head * head_dim)
    _compact(source, op.keys_values.stride, length, head_dim, keys)
    _compact(advance(source, op.queries.width), op.keys_values.stride, length, head_dim, values)

    stride, scale = op.queries.stride, np.float32(LOG2_E / np.sqrt(head_dim))
    for first in range(0, count, BLOCK):
        own = min(BLOCK, count - first)
        queries = row_of(op.queries, span[SpanField.FIRST_QUERY.value] + first)
        queries = advance(queries, head * head_dim)
        for query in range(own):
            for index in range(head_dim):
                across[index * BLOCK + query] = queries[query * stride + index] * scale
        if first + BLOCK < count:
            _prefetch_rows(advance(queries, BLOCK * stride), stride, head_dim)
        bias = zeros, 0
        if op.distance_bias:
            centre = (2 * head + 1) * op.reach + span[SpanField.POSITION.value] + first
            bias = advance(op.distance_bias, centre), -1
        _score(keys, length, head_dim, across, bias, scores)
        for query in range(0, own, LANES):
            _exponentiate(advance(scores, query), length, advance(inverses, query))
        _weigh(scores, own, values, length, head_dim, zeros, (queries, stride))
        for query in range(own):
            for index in range(query * stride, query * stride + head_dim, LANES):
                store(queries, index, load(queries, index) * splat(inverses[query]))


@kernel
def _compact(source: Pointer, stride: int, length: int, head_dim: int, target: Pointer) -> None:
    """Every block of queries reads the head again, and far faster from adjacent lines."""
    for row in range(length):
        for column in range(0, head_dim, BLOCK):
            for index in range(0, BLOCK, LANES):
                value = load(source, row * stride + column + index)
                store(target, column * length + row * BLOCK + index, value)


@kernel
def _prefetch_rows(first: Pointer, stride: int, width: int) -> None:
    for row in range(BLOCK):
        for index in range(0, width, LANES):
            prefetch(first, row * stride + index)


@kernel
def _score(
    keys: Pointer, length: int, head_dim: int, across: Pointer, bias: Strided, scores: Pointer
) -> None:
    for key in range(0, length, TILE_ROWS):
        out = advance(scores, key * BLOCK), BLOCK
        start = advance(bias[0], key * bias[1]), bias[1]
        for column in range(0, head_dim, BLOCK):
            left = advance(keys, column * length + key * BLOCK), BLOCK, 1
            right = advance(across, column * BLOCK), BLOCK
            _tile(min(TILE_ROWS, length - key), BLOCK, left, right, start, out, None)
            start = out


@kernel
def _weigh(
    weights: Pointer,
    queries: int,
    values: Pointer,
    length: int,
    head_dim: int,
    zeros: Pointer,
    results: Strided,
) -> None:
    passes = (queries + TILE_ROWS - 1) // TILE_ROWS
    for column in range(0, head_dim, BLOCK):
        right = advance(values, column * length), BLOCK
        for index in range(passes):
            first, end = queries * index // passes, queries * (index + 1) // passes
            left = advance(weights, first), 1, BLOCK
            out = advance(results[0], first * results[1] + column), results[1]
            _tile(end - first, length, left, right, (zeros, 0), out, None)


@kernel
def _exponentiate(scores: Pointer, keys: int, inverses: Pointer) -> None:
    """The numerators of LANES queries' softmaxes, in place, and the inverses of their sums."""
    # Two chains, since one would wait on latency. The greatest is the same in any order.
    most = other = load(scores, (keys - 1) * BLOCK)
    for key in range(0, keys - 1, 2):
        even, odd = load(scores, key * BLOCK), load(scores, (key + 1) * BLOCK)
        most, other = if_less(most, even, even, most), if_less(other, odd, odd, other)
    most, least, total = if_less(most, other, other, most), splat(_LEAST_SCORE), splat(0.0)
    for key in range(keys):
        score = load(scores, key * BLOCK) - most
        weight = exp2(if_less(score, least, least, score))
        store(scores, key * BLOCK, weight)
        total = total + weight
    store(inverses, 0, splat(1.0) / total)

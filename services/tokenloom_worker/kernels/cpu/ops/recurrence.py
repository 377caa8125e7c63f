"""Gated DeltaNet: a causal convolution, then the gated delta rule.

A prompt is read token by token, by the code that decodes, so chunking cannot change a bit. That
costs a few percent of the layer's products. A task is one key head of one chunk.

A key head's part of a slot:

    position   how many tokens the matrices have taken in
    inputs     [ring, input_floats]: the latest tokens' projections, at position % ring
    matrices   [value heads of this key head, value_dim / PANEL, key_dim, PANEL]

A draft runs on a copy of the matrices. Its inputs stay in the ring, from which the next chunk
replays those that were accepted.
"""

from typing import NamedTuple

import numpy as np
import torch

from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.ops.rows import activate, copy_floats, dot, store_within
from tokenloom_worker.kernels.cpu.packing import round_up
from tokenloom_worker.kernels.cpu.program import ChunkField, Rows, Step, row_of
from tokenloom_worker.kernels.cpu.structs import Floats, Ints
from tokenloom_worker.kernels.cpu.vector import (
    LANES,
    Pointer,
    Vector,
    advance,
    exp,
    floats_at,
    fma,
    if_less,
    load,
    splat,
    store,
)
from tokenloom_worker.kernels.interface import Activation, RecurrenceShape
from tokenloom_worker.kv_cache import MOST_STATE_DRAFT

_PANEL = 2 * LANES  # columns of a matrix that stay in L1 between its two passes
_LEAST_DECAY = 1e-12  # less changes no sum, and would make denormals, which are slow
_CHUNK_FIELDS = len(ChunkField)
_POSITION_BASE = 2**20  # a position is two floats, each exact


class State(NamedTuple):
    """The sizes of one key head's part of a slot, in floats."""

    key_heads: int
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    taps: int
    channels: int  # a query, a key and the values, padded. An input's betas and decays follow
    input_floats: int
    ring: int
    matrix_floats: int
    floats: int

    @classmethod
    def of(cls, shape: RecurrenceShape) -> "State":
        group, ring = shape.value_heads // shape.key_heads, shape.taps - 1 + MOST_STATE_DRAFT
        channels = round_up(2 * shape.key_dim + group * shape.value_dim, LANES)
        inputs = channels + round_up(2 * group, LANES)
        matrix = shape.key_dim * round_up(shape.value_dim, _PANEL)
        dims = shape.key_heads, group, shape.key_dim, shape.value_dim, shape.taps
        return cls(*dims, channels, inputs, ring, matrix, LANES + ring * inputs + group * matrix)

    @property
    def scratch_floats(self) -> int:
        return self.channels + _PANEL + self.group * self.matrix_floats


class Slots(NamedTuple):
    """Where a layer's states are."""

    pool: Ints  # [1]: the pool's address
    slot_floats: int
    offset: int


class Recurrence(NamedTuple):
    source: Rows  # queries, keys, values, betas, decays
    target: Rows
    state: State
    slots: Slots
    convolution: Floats  # from `convolution_by_head`
    decay_rates: Floats  # [value heads]
    decay_bias: Floats


def convolution_by_head(weights: torch.Tensor, state: State) -> torch.Tensor:
    """[all channels, taps] becomes [key heads, taps, channels]."""
    keys = state.key_heads * state.key_dim
    parts = weights.tensor_split([keys, 2 * keys])
    joined = torch.cat([part.reshape(state.key_heads, -1, state.taps) for part in parts], dim=1)
    return torch.nn.functional.pad(joined.mT, (0, state.channels - joined.shape[1])).contiguous()


@kernel
def recur(op: Recurrence, step: Step, task: int, scratch: Pointer) -> None:
    state = op.state
    index, head = divmod(task, state.key_heads)
    chunk = advance(step.chunks, index * _CHUNK_FIELDS)
    first_row, saves = chunk[ChunkField.FIRST_ROW.value], chunk[ChunkField.SAVES.value]
    start = step.positions[first_row]
    end = start + chunk[ChunkField.TOKENS.value]
    certain = end - chunk[ChunkField.DRAFTED.value]
    own = _part(op, chunk[ChunkField.TARGET.value], head)
    if start == 0:
        for offset in range(0, state.floats, LANES):
            store(own, offset, splat(0.0))
    elif chunk[ChunkField.SOURCE.value] != chunk[ChunkField.TARGET.value]:
        copy_floats(_part(op, chunk[ChunkField.SOURCE.value], head), own, state.floats)
    reached = int(own[0]) * _POSITION_BASE + int(own[1])
    inputs = advance(own, LANES)
    matrices = advance(inputs, state.ring * state.input_floats)
    # Not MOST_STATE_DRAFT itself: cached machine code would outlive a change to that file.
    remembered = state.ring - (state.taps - 1)
    if not 0 <= start - reached <= remembered:  # a scheduler's bug must not pass for text
        reached, matrices[0] = start, np.nan

    for position in range(reached, end):
        row, out = first_row + position - start, floats_at(0)
        if position >= start:
            _gather(state, row_of(op.source, row), head, _input(state, inputs, position))
            out = advance(row_of(op.target, row), head * state.group * state.value_dim)
        if position == certain:
            copy = advance(scratch, state.channels + _PANEL)
            copy_floats(matrices, copy, state.group * state.matrix_floats)
            matrices = copy
        _take_token(op, head, inputs, position, matrices, out, scratch)
        if position < certain:
            own[0], own[1] = divmod(position + 1, _POSITION_BASE)
        if step.saves[saves] == position + 1:
            copy_floats(own, _part(op, step.saves[saves + 1], head), state.floats)
            saves += 2


@kernel
def _part(op: Recurrence, slot: int, head: int) -> Pointer:
    offset = slot * op.slots.slot_floats + op.slots.offset + head * op.state.floats
    return advance(floats_at(op.slots.pool[0]), offset)


@kernel
def _input(state: State, inputs: Pointer, position: int) -> Pointer:
    return advance(inputs, position % state.ring * state.input_floats)


@kernel
def _gather(state: State, row: Pointer, head: int, out: Pointer) -> None:
    key_dim, group, values = state.key_dim, state.group, state.group * state.value_dim
    for size, place in (
        (key_dim, 0),
        (key_dim, key_dim),
        (values, 2 * key_dim),
        (group, state.channels),
        (group, state.channels + group),
    ):
        copy_floats(advance(row, head * size), advance(out, place), size)
        row = advance(row, state.key_heads * size)


@kernel
def _take_token(
    op: Recurrence,
    head: int,
    inputs: Pointer,
    position: int,
    matrices: Pointer,
    out: Pointer,  # null for a token that is replayed
    mixed: Pointer,
) -> None:
    state, key_dim = op.state, op.state.key_dim
    weights = advance(op.convolution, head * state.taps * state.channels)
    _convolve(state, weights, inputs, position, mixed)
    query, key = mixed, advance(mixed, key_dim)
    _normalise(query, key_dim, np.float32(1 / np.sqrt(key_dim)))
    _normalise(key, key_dim, np.float32(1))
    gates = advance(_input(state, inputs, position), state.channels)
    for member in range(state.group):
        number = head * state.group + member
        beta = activate(Activation.SIGMOID.value, splat(gates[member]))
        pace = _softplus(splat(gates[state.group + member] + op.decay_bias[number]))
        decay = exp(splat(-op.decay_rates[number]) * pace)
        decay = if_less(decay, splat(_LEAST_DECAY), splat(0.0), decay)
        first = member * state.value_dim
        matrix = advance(matrices, member * state.matrix_floats)
        value, own_out = advance(key, key_dim + first), advance(out, first) if out else out
        _delta_rule(state, matrix, query, key, value, beta, decay, own_out)


@kernel
def _convolve(state: State, weights: Pointer, inputs: Pointer, position: int, out: Pointer) -> None:
    for index in range(0, state.channels + _PANEL, LANES):
        store(out, index, splat(0.0))
    for back in range(min(state.taps, position + 1)):
        x = _input(state, inputs, position - back)
        tap = advance(weights, (state.taps - 1 - back) * state.channels)
        for index in range(0, state.channels, LANES):
            store(out, index, fma(load(x, index), load(tap, index), load(out, index)))
    for index in range(0, state.channels, LANES):
        store(out, index, activate(Activation.SILU.value, load(out, index)))


@kernel
def _normalise(x: Pointer, width: int, length: np.float32) -> None:
    scale = length / np.sqrt(dot(x, x, width) + np.float32(1e-6))
    for index in range(width):
        x[index] *= scale


@kernel
def _delta_rule(
    state: State,
    matrix: Pointer,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    beta: Vector,
    decay: Vector,
    out: Pointer,
) -> None:
    """matrix = decay * matrix + outer(key, delta), and out = query @ matrix.

    The old matrix is read once for both products, since the update's part of `out` is
    (query . key) * delta.
    """
    overlap = splat(dot(query, key, state.key_dim))
    for first in range(0, state.value_dim, _PANEL):
        panel = advance(matrix, first * state.key_dim)
        key_low = key_high = query_low = query_high = splat(0.0)
        for index in range(state.key_dim):
            low, high = load(panel, index * _PANEL), load(panel, index * _PANEL + LANES)
            k, q = splat(key[index]), splat(query[index])
            key_low, key_high = fma(k, low, key_low), fma(k, high, key_high)
            query_low, query_high = fma(q, low, query_low), fma(q, high, query_high)
        delta_low = (load(value, first) - key_low * decay) * beta
        delta_high = (load(value, first + LANES) - key_high * decay) * beta
        for index in range(state.key_dim):
            k, row = splat(key[index]), advance(panel, index * _PANEL)
            store(row, 0, fma(k, delta_low, load(row, 0) * decay))
            store(row, LANES, fma(k, delta_high, load(row, LANES) * decay))
        if out:
            low = fma(overlap, delta_low, query_low * decay)
            high = fma(overlap, delta_high, query_high * decay)
            store_within(out, first, low, state.value_dim)
            store_within(out, first + LANES, high, state.value_dim)


@kernel
def _softplus(x: Vector) -> Vector:
    """max(x, 0) + ln(1 + u), where u = e ** -|x|, and ln(1 + u) = 2 atanh(u / (2 + u))."""
    zero = splat(0.0)
    u = exp(if_less(x, zero, x, zero - x))
    s, series = u / (splat(2.0) + u), zero
    for power in range(15, 0, -2):
        series = fma(series, s * s, splat(2 / power))
    return fma(series, s, if_less(x, zero, zero, x))

"""Records an encoder's pass once, and replays it for each batch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.nn import LayerNorm

from tokenloom_worker.kernels.cpu.encoder import attention, linear, rows
from tokenloom_worker.kernels.cpu.encoder.attention import SPAN_FIELDS, SPAN_QUERIES
from tokenloom_worker.kernels.cpu.encoder.weights import EncoderWeights, Layer, Matrix, Packer
from tokenloom_worker.kernels.cpu.executor import Executor
from tokenloom_worker.kernels.cpu.packing import aligned_zeros, round_up
from tokenloom_worker.kernels.cpu.program import Count, Program, Rows, Step, Tasks
from tokenloom_worker.kernels.cpu.vector import LANES


class _Stream(NamedTuple):
    """The rows that a layer computes: every token's, or each input's first."""

    states: Rows
    counted: int
    spans: NDArray[np.int64]
    spans_counted: int


class EncoderGraph:
    """A batch has at most `capacity` tokens. Only one thread at a time may run the graph."""

    def __init__(self, weights: EncoderWeights, capacity: int, threads: int) -> None:
        self.capacity = capacity
        self._program, self._packer = Program(), Packer()
        self._heads, self._table_rows = weights.heads, [len(table) for table in weights.tables]
        self._distance_bias, self._reach = None, 0
        if weights.distance_bias is not None:  # the lanes past a block's last query read on
            self._reach = weights.distance_bias.shape[1] // 2
            bias = weights.distance_bias * attention.LOG2_E
            self._distance_bias = np.pad(bias.numpy().ravel(), (0, attention.BLOCK))
        width = weights.tables[0].shape[1]
        self._indices = np.zeros((len(weights.tables), capacity), np.int64)
        self._first_rows = np.zeros(capacity, np.int64)
        self._queries, self._update = self._rows(width), self._rows(width)
        self._keys_values = self._rows(2 * width)
        self._inner = self._rows(weights.layers[0].up.out_features)
        spans = np.zeros((2, capacity, SPAN_FIELDS), np.int64)
        self._tokens = _Stream(self._rows(width), Count.TOKENS, spans[0], Count.SPANS)
        self._firsts = _Stream(self._rows(width), Count.CHUNKS, spans[1], Count.CHUNKS)
        self._record(weights)
        self._executor = Executor(threads, self._program.scratch_floats)

    def forward(
        self, indices: Sequence[NDArray[np.int64]], lengths: Sequence[int], first_only: bool
    ) -> NDArray[np.float32]:
        """[tokens or inputs, width], for inputs that lie end to end. `indices` is by table."""
        *starts, tokens = accumulate(lengths, initial=0)
        # Kernels use raw pointers, so a bad input must stop here.
        assert min(lengths) > 0 and tokens <= self.capacity
        assert self._distance_bias is None or max(lengths) <= self._reach
        for row, given, limit in zip(self._indices, indices, self._table_rows, strict=True):
            if given.min() < 0 or given.max() >= limit:
                raise IndexError(f"an index is out of range for an embedding of {limit} rows")
            row[:tokens] = given
        inputs = list(zip(starts, lengths, strict=True))
        spans = [
            (start + position, min(SPAN_QUERIES, length - position), position, start, length)
            for start, length in inputs
            for position in range(0, length, SPAN_QUERIES)
        ]
        self._tokens.spans[: len(spans)] = spans
        if first_only:
            self._first_rows[: len(inputs)] = starts
            self._firsts.spans[: len(inputs)] = [(i, 1, 0, *keys) for i, keys in enumerate(inputs)]
        counts = np.zeros(len(Count), np.int64)
        counts[[Count.TOKENS, Count.CHUNKS, Count.SPANS]] = tokens, len(inputs), len(spans)
        step = Step._make([None] * len(Step._fields))._replace(counts=counts)
        self._executor.run(self._first_pass if first_only else self._whole_pass, step)
        states, counted, *_ = self._firsts if first_only else self._tokens
        result: NDArray[np.float32] = states.values[: counts[counted], : states.width].copy()
        return result

    def _record(self, weights: EncoderWeights) -> None:
        """The two passes differ only in the rows for which the last layer has queries."""
        self._embed(weights)
        *layers, last = weights.layers
        for layer in layers:
            self._layer(layer, self._pack(layer), self._tokens)
        shared, matrices = self._program.cut(), self._pack(last)
        self._layer(last, matrices, self._tokens)
        self._whole_pass = np.concatenate([shared, self._program.cut()])
        self._gather(self._tokens.states, self._first_rows, self._firsts.states, Count.CHUNKS)
        self._layer(last, matrices, self._firsts)
        self._first_pass = np.concatenate([shared, self._program.cut()])

    def _embed(self, weights: EncoderWeights) -> None:
        states, last = self._tokens.states, len(weights.tables) - 1
        for index, table in enumerate(weights.tables):
            source = Rows(table.detach().contiguous(), states.width, states.width)
            target = self._update if index == last else states
            self._gather(source, self._indices[index], target, Count.TOKENS, 0 < index < last)
        self._add_norm(weights.norm, self._tokens)

    def _pack(self, layer: Layer) -> list[Matrix]:
        parts = [layer.key, layer.value], [layer.query], [layer.output], [layer.up], [layer.down]
        return [self._packer.pack(*linears) for linears in parts]

    def _layer(self, layer: Layer, matrices: list[Matrix], stream: _Stream) -> None:
        key_value, query, output, up, down = matrices
        self._linear(self._tokens.states, key_value, self._keys_values, Count.TOKENS)
        self._linear(stream.states, query, self._queries, stream.counted)
        self._attend(stream)
        self._linear(self._queries, output, self._update, stream.counted)
        self._add_norm(layer.attention_norm, stream)
        self._linear(stream.states, up, self._inner, stream.counted, activated=True)
        self._linear(self._inner, down, self._update, stream.counted)
        self._add_norm(layer.final_norm, stream)

    def _linear(
        self, x: Rows, matrix: Matrix, out: Rows, counted: int, activated: bool = False
    ) -> None:
        first = 0
        for weights in matrix.slices:
            groups, depth, _ = weights.shape
            source, bias = (
                Rows(x.values[:, first:], x.stride, depth),
                None if first else matrix.bias,
            )
            first += depth
            ends = activated and first == x.width
            product = linear.Product(source, out, weights, bias, groups, counted, ends)
            tasks = Tasks(counted, linear.TASK_ROWS, groups)
            self._program.add(linear.encoder_multiply, product, tasks)
        assert first == x.width and len(matrix.bias) == round_up(out.width, linear.GROUP_COLUMNS)

    def _attend(self, stream: _Stream) -> None:
        queries, bias, heads = self._queries, self._distance_bias, self._heads
        op = attention.Attention(queries, self._keys_values, stream.spans, heads, bias, self._reach)
        scratch = attention.scratch_floats(queries.width // heads, self.capacity)
        tasks = Tasks(stream.spans_counted, size=1, parts=heads)
        self._program.add(attention.encoder_attend, op, tasks, scratch)

    def _add_norm(self, norm: LayerNorm, stream: _Stream) -> None:
        states, counted, *_ = stream
        op = rows.NormedSum(self._update, states, norm.weight, norm.bias, norm.eps, counted)
        self._program.add(rows.encoder_add_norm, op, Tasks(counted))

    def _gather(
        self, x: Rows, indices: NDArray[np.int64], out: Rows, counted: int, adds: bool = False
    ) -> None:
        op = rows.Gathered(x, indices, out, counted, adds)
        self._program.add(rows.encoder_gather, op, Tasks(counted))

    def _rows(self, width: int) -> Rows:
        # An odd number of vectors, so that rows do not compete for a set of the cache.
        stride = round_up(width, 4 * LANES) + LANES
        return Rows(aligned_zeros(self.capacity * stride).reshape(-1, stride), stride, width)

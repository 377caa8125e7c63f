"""The kernel interface on a CPU: it records operations into a program and runs it."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_worker.batch import Chunk
from tokenloom_worker.kernels.cpu import packing
from tokenloom_worker.kernels.cpu.cache import CpuCache
from tokenloom_worker.kernels.cpu.executor import Executor
from tokenloom_worker.kernels.cpu.formats import FORMATS, int8
from tokenloom_worker.kernels.cpu.formats.base import RowForm
from tokenloom_worker.kernels.cpu.formats.coded.rows import RUN, RUN_FLOATS
from tokenloom_worker.kernels.cpu.layout import Layout
from tokenloom_worker.kernels.cpu.ops import linear, low_rank, rows
from tokenloom_worker.kernels.cpu.ops.attention import attend, rope, softmax
from tokenloom_worker.kernels.cpu.ops.linear import GROUP_COLUMNS, Ending, Epilogue
from tokenloom_worker.kernels.cpu.packing import Packed, aligned_zeros, matrices_of, round_up
from tokenloom_worker.kernels.cpu.program import Count, Program, Rows, Step, Tasks
from tokenloom_worker.kernels.cpu.vector import LANES
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import (
    Activation,
    CacheShape,
    ImageUse,
    Linear,
    Norm,
    Rotations,
)
from tokenloom_worker.kernels.quantize import BLOCK
from tokenloom_worker.kv_cache import Pool
from tokenloom_worker.ranks.group import Ranks

# The kernel, the activations in a block, and the floats that hold them.
_QUANTISERS = {
    RowForm.INT16: (linear.rows_to_int16, BLOCK, int8.ROW_BLOCK_FLOATS),
    RowForm.INT8: (linear.rows_to_int8, RUN, RUN_FLOATS),
}


class CpuGraph:
    def __init__(self, shape: CacheShape, step_tokens: int, threads: int, ranks: Ranks) -> None:
        self.ranks = ranks
        self.cache = CpuCache(shape)
        self._layout = Layout(shape, self.cache, threads)
        self._shape = shape
        self._step_tokens = step_tokens
        self._threads = threads
        self._vocab_size = 2**31
        self._program = Program()
        self._slabs = packing.Slabs()
        self._shared_rows: dict[tuple[str, int, int], Rows] = {}
        self._selections: dict[int, softmax.Selection] = {}  # by layer
        self._images = ImageUse()
        self._wholes: dict[int, Rows] = {}  # by the id of their part
        self._stages: list[tuple[NDArray[np.void], Rows, Rows]] = []  # operations, then a join

    def rows(self, width: int, per_token: int = 1) -> Rows:
        # An odd number of vectors, so that the rows of a tile do not compete for a set of the
        # cache. A product that starts within a group may store almost a group past the width.
        stride = round_up(width, math.lcm(GROUP_COLUMNS, BLOCK)) + GROUP_COLUMNS + LANES
        floats = aligned_zeros(per_token * self._step_tokens * stride)
        return Rows(floats.reshape(-1, stride), stride, width)

    def pack(self, weight_format: WeightFormat, *parts: Linear) -> Packed:
        return packing.pack(weight_format, parts, self._slabs)

    def pack_gated(self, weight_format: WeightFormat, gate: Linear, up: Linear) -> Packed:
        return packing.pack_gated(weight_format, gate, up, self._slabs)

    def embed(self, table: Packed, out: Rows, scale: float) -> None:
        self._vocab_size = min(self._vocab_size, table.width)
        self._program.keep(table)
        lookup = linear.Lookup(out, matrices_of([table]), scale)
        self._program.add(linear.look_up, lookup, Tasks(), LANES)

    def joined(self, part: Rows, width: int) -> Rows:
        if self.ranks.count == 1:
            return part
        self._stages.append((self._program.cut(), part, whole := self._whole_of(part, width)))
        return whole

    def rms_norm(self, x: Rows, norm: Norm, out: Rows) -> None:
        self._program.add(rows.norm_rows, _normed(x, norm, out), Tasks())

    def add_norm(self, x: Rows, norm: Norm, total: Rows, scale: float) -> None:
        first = self.ranks.index * total.width
        normed = _normed(x, norm, total)._replace(first_column=first, scale=scale)
        self._program.add(rows.add_normed_rows, normed, Tasks())

    def linear(self, x: Rows, matrix: Packed, out: Rows) -> None:
        updates = self._updates(x, matrix)
        first = 0  # from left to right, since a product also stores its padding
        for part in (matrix, *matrix.following):
            own = Rows(out.values[:, first:], out.stride, part.width)
            self._multiply(x, part, own, Epilogue(), _from_column(updates, first))
            first += part.width
        assert first == out.width

    def add_linear(self, x: Rows, matrix: Packed, total: Rows, scale: float) -> None:
        self._multiply(x, matrix, total, Epilogue(Ending.ADD, scale), self._updates(x, matrix))

    def gated_linear(self, x: Rows, matrix: Packed, out: Rows, activation: Activation) -> None:
        if not matrix.following:
            updates = self._updates(x, matrix, (0, LANES), GROUP_COLUMNS)
            self._multiply(x, matrix, out, Epilogue(Ending.GATE, activation=activation), updates)
            return
        updates = self._updates(x, matrix, (0, second := round_up(out.width, GROUP_COLUMNS)))
        self._multiply(x, matrix, gate := self._shared("gate", out.width, 1), Epilogue(), updates)
        self._multiply(x, matrix.following[0], out, Epilogue(), _from_column(updates, second))
        self._program.add(rows.gate_rows, rows.Gated(gate, out, activation), Tasks())

    def rotate_and_cache(
        self, qkv: Rows, layer: int, norms: tuple[Norm, Norm] | None, rotations: Rotations | None
    ) -> None:
        heads, table, axes = self.cache.heads(layer), None, self._images.rope_axes
        if rotations is not None:
            assert len(rotations) == self._shape.context * (2 if self._shape.long_after else 1)
            assert 2 * rotations.shape[2] <= heads.head_dim
            assert len(axes) in (0, rotations.shape[2])
            table = np.ascontiguousarray(rotations)
        rotated = rope.Rotated(
            qkv=qkv,
            heads=heads,
            kv_heads=(qkv.width // heads.head_dim - heads.query_heads) // 2,
            rotations=table,
            pairs=0 if table is None else table.shape[2],
            query_weights=norms and _floats(norms[0].weight),
            key_weights=norms and _floats(norms[1].weight),
            epsilon=norms[0].epsilon if norms else 0,
            axes=np.array(axes, np.int64) if axes and table is not None else None,
        )
        self._program.add(rope.rotate_and_cache, rotated, Tasks(), LANES + heads.head_dim)

    def attend(
        self,
        qkv: Rows,
        layer: int,
        out: Rows,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        both_ways = layer in self._images.both_ways_layers
        heads = self.cache.heads(layer)._replace(images_both_ways=both_ways)
        selection = self._selections.get(layer, softmax.Selection())
        states = self._layout.part_states
        op = attend.Attention(qkv, out, heads, scale, softcap or 0, sinks, selection, states)
        tasks = Tasks(Count.SPAN_PARTS, size=1, parts=heads.kv_heads)
        self._program.add(attend.attend, op, tasks, heads.scratch_floats(self._shape.context))
        if heads.part_positions < self._shape.context:
            self._program.add(attend.merge_parts, op, tasks._replace(counted=Count.SPLIT_SPANS))

    def output(
        self, x: Rows, norm: Norm | None, head: Packed, scale: float, softcap: float | None
    ) -> None:
        program = self._program
        self._normed = self.rows(x.width, per_token=2)  # for its logits, and as its state
        self._logits = self._own_logits = self.rows(head.width)
        program.add(rows.norm_output_rows, _normed(x, norm, self._normed), Tasks(Count.OUTPUT_ROWS))
        epilogue = Epilogue(scale=scale, limit=softcap or 0)
        self._multiply(self._normed, head, self._logits, epilogue, count=Count.LOGIT_ROWS)
        if self.ranks.count > 1:
            self._logits = self._whole_of(self._own_logits, self._vocab_size)
        self._last_stage = program.cut()
        self._executor = Executor(self._threads, program.scratch_floats)

    def allocate_cache(self, blocks: int, window_blocks: int | None = None, slots: int = 1) -> None:
        window_blocks = blocks if window_blocks is None else window_blocks
        sizes = {Pool.FULL: blocks, Pool.WINDOW: window_blocks, Pool.STATE: slots}
        self.ranks.everywhere(CpuGraph._allocate_cache, self, sizes)

    def _allocate_cache(self, sizes: dict[Pool, int]) -> None:
        self.cache.allocate(sizes)

    def forward(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        step = self._step = self._layout.step(chunks, self._program.counts)
        assert len(step.token_ids) <= self._step_tokens
        assert step.token_ids.min() >= 0 and step.token_ids.max() < self._vocab_size
        self.ranks.everywhere(CpuGraph._run, self, step)
        return _filled(self._logits, step.counts[Count.LOGIT_ROWS])

    def final_states(self) -> NDArray[np.float32]:
        counts = self._step.counts
        return _filled(self._normed, counts[Count.OUTPUT_ROWS])[counts[Count.LOGIT_ROWS] :].copy()

    def _run(self, step: Step) -> None:
        for operations, part, whole in self._stages:
            self._executor.run(operations, step)
            self._join(part, whole, len(step.token_ids))
        self._executor.run(self._last_stage, step)
        if self.ranks.count > 1 and (logit_rows := step.counts[Count.LOGIT_ROWS]):
            self._join(self._own_logits, self._logits, logit_rows)

    def _whole_of(self, part: Rows, width: int) -> Rows:
        if id(part) not in self._wholes:
            self.ranks.prepare_to_join(torch.from_numpy(part.values))
            self._wholes[id(part)] = self.rows(width)
        return self._wholes[id(part)]

    def _join(self, part: Rows, whole: Rows, count: int) -> None:
        self.ranks.join(*(torch.from_numpy(_filled(rows, count)) for rows in (part, whole)))

    def _updates(
        self, x: Rows, matrix: Packed, firsts: Sequence[int] = (), spacing: int = LANES
    ) -> Rows | None:
        """What adapters add to the matrix's sums. By default its parts lie side by side there."""
        if not (parts := matrix.adaptable):
            return None
        firsts = firsts or list(accumulate(parts.outputs[:-1], initial=0))
        numbers = (-1 if number is None else number for number in parts.targets)
        table = [(*part, spacing) for part in zip(numbers, parts.outputs, firsts, strict=True)]
        # Only matrices of one layout share a buffer, so that its padding stays zero.
        width = sum(round_up(outputs, GROUP_COLUMNS) for outputs in parts.outputs)
        updates = self._shared(f"updates {parts.outputs} {firsts}", width, 1)
        self._program.add(
            low_rank.find_updates,
            low_rank.Updates(x, updates, np.array(table, np.int64), len(table)),
            Tasks(Count.ADAPTER_BATCHES, size=1, parts=len(table)),
            low_rank.scratch_floats(x.width, parts.most_rank),
        )
        return updates

    def _multiply(
        self,
        x: Rows,
        matrix: Packed,
        out: Rows,
        epilogue: Epilogue,
        updates: Rows | None = None,
        count: int = Count.TOKENS,
    ) -> None:
        assert (matrix.depth, matrix.width) == (x.width, out.width)
        x = self._as_input(x, matrix, Tasks(count))
        self._program.keep(matrix)
        task_groups = linear.groups_per_task(matrix.groups, self._threads)
        product = linear.Product(x, out, matrices_of([matrix]), epilogue, task_groups, count)
        if updates:
            product = product._replace(updates=updates.values, update_stride=updates.stride)
        self._program.add(
            linear.multiply,
            product,
            Tasks(count, linear.TASK_ROWS, matrix.groups // task_groups),
            linear.PRODUCT_SCRATCH_FLOATS,
        )

    def _as_input(self, x: Rows, matrix: Packed, tasks: Tasks) -> Rows:
        """`x` in the form that the matrix's format multiplies."""
        if (form := FORMATS[matrix.format].row_form) is RowForm.FLOATS:
            return x
        quantize, block, block_floats = _QUANTISERS[form]
        floats = round_up(x.width, block) // block * block_floats
        target = self._shared("quantised", floats, tasks.repeats)._replace(width=x.width)
        quantised = linear.Quantised(x, target, tasks.counted, tasks.repeats, matrix.order)
        self._program.add(quantize, quantised, tasks, x.width)
        return target

    def _shared(self, purpose: str, width: int, per_token: int) -> Rows:
        if (key := (purpose, width, per_token)) not in self._shared_rows:
            self._shared_rows[key] = self.rows(width, per_token)
        return self._shared_rows[key]


def _filled(x: Rows, count: int) -> NDArray[np.float32]:
    values: NDArray[np.float32] = x.values[:count, : x.width]
    return values


def _from_column(x: Rows | None, first: int) -> Rows | None:
    return x and x._replace(values=x.values[:, first:])


def _floats(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _normed(x: Rows, norm: Norm | None, out: Rows) -> rows.Normed:
    if norm is None:
        return rows.Normed(x, out, None, 0, x.width)
    assert len(norm.weight) == x.width
    return rows.Normed(x, out, _floats(norm.weight), norm.epsilon, norm.group or x.width)

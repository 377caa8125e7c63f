"""A recorded forward pass, and the step that it runs on, as data that compiled code can read."""

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from tokenloom_worker.kernels.cpu.jit import compiled_address, kernel
from tokenloom_worker.kernels.cpu.structs import Floats, Ints, type_of, words_of
from tokenloom_worker.kernels.cpu.vector import Pointer, advance

ROWS_PER_TASK = 8
ADAPTER_ROWS = 8  # the most that share a pass over an adapter's weights


class Count(IntEnum):
    """Indices into `Step.counts`. Those that follow are for counts that an operation finds."""

    ONE = 0
    TOKENS = 1
    LOGIT_ROWS = 2
    OUTPUT_ROWS = 3
    CHUNKS = 4
    SPANS = 5
    SPAN_PARTS = 6  # the spans, times the number of tasks into which each is split
    SPLIT_SPANS = 7  # all of them, or 0
    ADAPTER_BATCHES = 8
    IMAGE_ROWS = 9


class Step(NamedTuple):
    """One batch, with a row for each token."""

    counts: Ints
    token_ids: Ints  # [rows]
    positions: Ints  # [rows]
    rotation_rows: Ints  # [rows]: into RoPE's table, whose second half is for long sequences
    tables: Ints  # [rows]: where the row's block table starts in `blocks` and `window_blocks`
    blocks: Ints  # every chunk's block table, end to end
    window_blocks: Ints
    spans: Ints  # [spans + 1]: bounds of the runs of rows that attend together
    output_rows: Ints  # the rows that want logits, then those that want states
    chunks: Ints  # [chunks, len(ChunkField)], for recurrent layers
    saves: Ints  # each chunk's pairs of a position and a slot, and then a position of -1
    adapters: Ints  # [rows]: the address of the row's adapter, or 0. Empty if no row has one
    adapter_batches: Ints  # [batches, 2]: a first row, and a number of rows with one adapter
    image_rows: Ints  # [image tokens, 2]: a row, and the address of its features
    # [rows]: the position before which a row sees all, in layers where images see both ways
    image_ends: Ints
    # [rows, 3]: as `rotation_rows`, for each axis of RoPE. Empty if the step has no image token
    coordinates: Ints


class ChunkField(IntEnum):
    FIRST_ROW = 0
    TOKENS = 1
    DRAFTED = 2
    SOURCE = 3  # slots
    TARGET = 4
    SAVES = 5  # where its part of `Step.saves` starts


class Rows(NamedTuple):
    """Activations. A row is padded with zeros, so that no product's store is ragged."""

    values: Floats  # [rows, width or more]
    stride: int
    width: int


class Tasks(NamedTuple):
    """There are `parts` tasks for every `size` of `repeats * step.counts[counted]` things."""

    counted: int = Count.TOKENS
    size: int = ROWS_PER_TASK
    parts: int = 1
    repeats: int = 1


OPERATION = np.dtype([(name, np.int64) for name in ("kernel", "arguments", *Tasks._fields)])
TaskKernel = Callable[[Any, Step, int, Pointer], None]  # arguments, step, task, a thread's scratch


class Program:
    """A kernel is compiled when it is first added, so a model pays only for what it uses."""

    def __init__(self) -> None:
        self.counts = len(Count)
        self.scratch_floats = 0
        self._operations: list[tuple[int, ...]] = []
        self._operands: list[object] = []  # owns the memory that the operations point into

    def add(self, task: TaskKernel, arguments: Any, tasks: Tasks, scratch_floats: int = 0) -> None:
        words = words_of(arguments)
        self._operands.append((arguments, words))
        self._operations.append((_address(task, type_of(arguments)), words.ctypes.data, *tasks))
        self.scratch_floats = max(self.scratch_floats, scratch_floats)

    def keep(self, operand: object) -> None:
        self._operands.append(operand)

    def new_count(self) -> int:
        """Is written once in a step, so a thread that runs late never sees another's value."""
        self.counts += 1
        return self.counts - 1

    def cut(self) -> np.ndarray:
        """The operations since the last cut."""
        operations, self._operations = self._operations, []
        return np.array(operations, OPERATION)


@cache
def _address(task: TaskKernel, arguments: Any) -> int:
    def entry(op: Any, step: Any, index: int, scratch: Pointer) -> None:
        task(op[0], step[0], index, scratch)

    step = type_of(Step._make([None] * len(Step._fields)))
    pointers = types.CPointer(arguments), types.CPointer(step)
    signature = types.void(*pointers, types.int64, types.CPointer(types.float32))
    return compiled_address(entry, signature, task.__name__)


@kernel
def row_of(rows: Rows, row: int) -> Pointer:
    return advance(rows.values, row * rows.stride)


@kernel
def task_rows(task: int, rows: int) -> range:
    return range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK))

"""Runs a whole recorded pass on several threads, without the GIL.

Each operation is cut into tasks that write disjoint outputs, so it cannot matter which thread
runs which. Threads claim tasks from a counter and move on once all are done. Nobody waits for a
thread to arrive, so one that starts late or is descheduled between tasks delays nothing. Between
steps the helpers sleep, which leaves the cores to the gateway.
"""

import threading
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from tokenloom_worker.kernels.cpu.attention import attend, rotate_and_cache
from tokenloom_worker.kernels.cpu.jit import entry_point, intrinsic, kernel
from tokenloom_worker.kernels.cpu.linear import count_linear_tasks, embed, linear
from tokenloom_worker.kernels.cpu.norm import rms_norm
from tokenloom_worker.kernels.cpu.packing import aligned_zeros
from tokenloom_worker.kernels.cpu.program import Heads, Kind, Operation, Step
from tokenloom_worker.kernels.cpu.tiles import weights_at
from tokenloom_worker.kernels.cpu.vector import Pointer, advance, floats_at

_ROWS_PER_TASK = 8
_COUNTER_STRIDE = 8  # a cache line for each operation's two counters
_SPINS_BEFORE_YIELD = 20_000  # some microseconds: about as long as a task

_sched_yield = types.ExternalFunction("sched_yield", types.intc())


class Executor:
    def __init__(self, threads: int, weight_format: type[np.generic], scratch_floats: int) -> None:
        self._run = entry_point(_run_program)
        self._like = np.empty(0, weight_format)  # its type picks the compiled variant
        self._scratch = aligned_zeros(scratch_floats)
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(threads - 1)]
        for inbox in self._inboxes:
            threading.Thread(target=self._help, args=(inbox,), name="kernels", daemon=True).start()

    def run(self, program: NDArray[np.void], heads: Heads, step: Step) -> None:
        # Counters are new each step, so a helper that wakes too late finds nothing left to claim.
        counters = np.zeros(len(program) * _COUNTER_STRIDE, np.int64)
        job = (program, heads, step, self._like, counters)
        for inbox in self._inboxes:
            inbox.put(job)
        self._run(*job, self._scratch.ctypes.data)

    def _help(self, inbox: SimpleQueue[Any]) -> None:
        scratch = aligned_zeros(len(self._scratch))
        while True:
            job = inbox.get()
            self._run(*job, scratch.ctypes.data)


def _run_program(
    program: NDArray[np.void],
    heads: Heads,
    step: Step,
    like: NDArray[Any],
    counters: NDArray[np.int64],
    scratch: int,
) -> None:
    for index in range(len(program)):
        op: Operation = program[index]
        weights = weights_at(op.weights, like)
        claimed, done = index * _COUNTER_STRIDE, index * _COUNTER_STRIDE + 1
        tasks = _count_tasks(op, heads, step)
        task = _fetch_and_increment(counters, claimed)
        while task < tasks:
            _run_task(op, weights, heads, step, task, floats_at(scratch))
            _fetch_and_increment(counters, done)
            task = _fetch_and_increment(counters, claimed)
        spins = 0
        while _load_acquire(counters, done) < tasks:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                _sched_yield()  # the thread that holds the last task may need this core


@kernel
def _count_tasks(op: Operation, heads: Heads, step: Step) -> int:
    if op.kind == Kind.ATTEND:
        return heads.kv_heads * (len(step.spans) - 1)
    rows = _count_rows(op, step)
    if op.groups:
        return count_linear_tasks(op, rows)
    return (rows + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK


@kernel
def _count_rows(op: Operation, step: Step) -> int:
    if op.kind == Kind.OUTPUT_NORM or op.kind == Kind.OUTPUT_LINEAR:
        return len(step.output_rows)
    return len(step.token_ids)


@kernel
def _run_task(
    op: Operation, weights: Pointer, heads: Heads, step: Step, task: int, scratch: Pointer
) -> None:
    rows = _count_rows(op, step)
    if op.kind == Kind.ATTEND:
        attend(op, heads, step, task, scratch)
        return
    if op.groups:
        linear(op, weights, rows, task, scratch)
        return
    for row in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        if op.kind == Kind.EMBED:
            embed(op, weights, step.token_ids[row], row, scratch)
        elif op.kind == Kind.ROTATE_AND_CACHE:
            rotate_and_cache(op, heads, step, row)
        else:
            source_row = step.output_rows[row] if op.kind == Kind.OUTPUT_NORM else row
            source = advance(floats_at(op.source), source_row * op.source_stride)
            target = advance(floats_at(op.target), row * op.target_stride)
            rms_norm(source, floats_at(op.weights), op.source_width, op.epsilon, target)


def _emit_element(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]])


@intrinsic
def _fetch_and_increment(_: Any, counters: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = _emit_element(context, builder, signature, args)
        return builder.atomic_rmw("add", counter, context.get_constant(types.int64, 1), "acq_rel")

    return types.int64(counters, types.intp), emit


@intrinsic
def _load_acquire(_: Any, counters: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = _emit_element(context, builder, signature, args)
        return builder.load_atomic(counter, "acquire", 8)

    return types.int64(counters, types.intp), emit

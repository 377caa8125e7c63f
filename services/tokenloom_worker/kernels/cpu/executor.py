"""Runs a whole recorded pass on several threads, without the GIL.

Each operation is cut into tasks that write disjoint outputs, so it cannot matter which thread
runs which. A thread works through its own share of them, whose weights lie in a row and so can be
prefetched, then helps with the other shares, and moves on once all are done. Nobody waits for a
thread to arrive, so one that starts late or is descheduled between operations delays nothing.
Between steps the helpers sleep, which leaves the cores to the gateway.
"""

import threading
from queue import SimpleQueue
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from tokenloom_worker.kernels.cpu.jit import entry_point, intrinsic, kernel
from tokenloom_worker.kernels.cpu.packing import aligned_zeros
from tokenloom_worker.kernels.cpu.program import Step
from tokenloom_worker.kernels.cpu.structs import words_of

_COUNTER_STRIDE = 8  # a cache line for each
_SPINS_BEFORE_YIELD = 20_000  # some microseconds: about as long as a task

_sched_yield = types.ExternalFunction("sched_yield", types.intc())


class Executor:
    def __init__(self, threads: int, scratch_floats: int) -> None:
        self._run = entry_point(_run_program)
        self._scratch = aligned_zeros(scratch_floats)
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(threads - 1)]
        for index in range(1, threads):
            threading.Thread(target=self._help, args=(index,), name="kernels", daemon=True).start()

    def run(self, operations: NDArray[np.void], step: Step) -> None:
        # Counters are new each step, so a helper that wakes too late finds nothing left to claim.
        shares = len(self._inboxes) + 1
        counters = np.zeros((len(operations), shares + 1, _COUNTER_STRIDE), np.int64)
        job = (operations, words_of(step), step.counts, counters)
        for inbox in self._inboxes:
            inbox.put(job)
        self._run(*job, 0, self._scratch.ctypes.data)

    def _help(self, thread: int) -> None:
        inbox, scratch = self._inboxes[thread - 1], aligned_zeros(len(self._scratch))
        while True:
            self._run(*inbox.get(), thread, scratch.ctypes.data)


def _run_program(
    operations: NDArray[np.void],
    step: NDArray[np.int64],
    counts: NDArray[np.int64],
    counters: NDArray[np.int64],  # for each operation: each share's claims, then the tasks done
    thread: int,
    scratch: int,
) -> None:
    shares = counters.shape[1] - 1
    for index in range(len(operations)):
        op = operations[index]
        tasks = (op["repeats"] * counts[op["counted"]] + op["size"] - 1) // op["size"] * op["parts"]
        first_counter = index * (shares + 1) * _COUNTER_STRIDE
        done = first_counter + shares * _COUNTER_STRIDE
        for turn in range(shares):
            share = (thread + turn) % shares
            claimed = first_counter + share * _COUNTER_STRIDE
            start, end = _share_start(share, shares, tasks), _share_start(share + 1, shares, tasks)
            finished = 0
            while start + _load_acquire(counters, claimed) < end:
                task = start + fetch_and_add(counters, claimed, 1)
                if task < end:
                    _call(op["kernel"], op["arguments"], step.ctypes.data, task, scratch)
                    finished += 1
            if finished:
                fetch_and_add(counters, done, finished)
        spins = 0
        while _load_acquire(counters, done) < tasks:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                _sched_yield()  # the thread that holds the last task may need this core


@kernel
def _share_start(share: int, shares: int, tasks: int) -> int:
    return (tasks * share + shares - 1) // shares


@intrinsic
def _call(_: Any, function: Any, arguments: Any, step: Any, task: Any, scratch: Any) -> Any:
    """Calls a task's kernel by its address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args[1:]])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(*[types.intp] * 5), emit


def _emit_element(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    if isinstance(signature.args[0], types.CPointer):
        return builder.gep(args[0], [args[1]])
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]])


@intrinsic
def fetch_and_add(_: Any, counters: Any, index: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = _emit_element(context, builder, signature, args)
        return builder.atomic_rmw("add", counter, args[2], "acq_rel")

    return types.int64(counters, types.intp, types.int64), emit


@intrinsic
def _load_acquire(_: Any, counters: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = _emit_element(context, builder, signature, args)
        return builder.load_atomic(counter, "acquire", 8)

    return types.int64(counters, types.intp), emit

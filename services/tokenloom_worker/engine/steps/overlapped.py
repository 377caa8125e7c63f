"""The driver for sampling on a GPU. The GPU runs one step while the CPU records the step before."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tokenloom_worker.engine.outputs import OUT_OF_MEMORY
from tokenloom_worker.engine.sampling.readout import Readout, Runner
from tokenloom_worker.engine.sequence import Plan
from tokenloom_worker.engine.steps.core import EngineCore
from tokenloom_worker.engine.thread import ModelThread


class _Step(NamedTuple):
    plan: Plan
    readout: Readout
    started: float


class OverlappedDriver:
    def __init__(self, core: EngineCore, thread: ModelThread, runner: Runner) -> None:
        self._core = core
        self._thread = thread
        self._runner = runner
        self._in_flight: _Step | None = None  # launched, and not yet recorded
        self._recording_seconds = 0.0  # of the latest step, without the wait for the GPU

    def turn(self) -> None:
        """Launches a step, records the last step, and only then queues the new step's sampling.

        So every token is drawn under up-to-date parameters, penalties and masks.
        """
        core, thread = self._core, self._thread
        last, self._in_flight = self._in_flight, None
        if not last:
            thread.run_commands(wait=not core.has_work)
        planning = time.perf_counter()
        plan = core.schedule(last and last.plan)
        started = time.perf_counter()
        if plan:
            thread.current_step = object()
            with self._dropping_if_out_of_memory(plan):
                self._runner.launch(plan)
            # Drafts ride only on steps that read no prompt, and a prompt takes longer to lay out.
            if all(len(chunk.token_ids) == 1 + chunk.drafted for _, chunk in plan):
                core.record_host_time(self._recording_seconds + time.perf_counter() - planning)
        if last:
            self._record(last)
            started = time.perf_counter()  # until now, the new step only waited for the GPU
            if not plan:
                thread.current_step = None
            core.flush()
            thread.run_commands()
        if any(sequence.still_wants(chunk) for sequence, chunk in plan):
            with self._dropping_if_out_of_memory(plan):
                self._in_flight = _Step(plan, self._runner.read_out(plan), started)
                return
        thread.current_step = None
        core.flush()

    def _record(self, step: _Step) -> None:
        _ = step.readout.states  # waits for the GPU
        arrived = time.perf_counter()
        self._core.record(step.plan, step.readout, step.started)
        self._recording_seconds = time.perf_counter() - arrived

    @contextmanager
    def _dropping_if_out_of_memory(self, plan: Plan) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            self._core.drop({sequence: OUT_OF_MEMORY for sequence, _ in plan})

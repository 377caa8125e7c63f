"""Notices that the model's thread has crashed or stalled, or that a rank has ended."""

import asyncio
from collections.abc import Callable

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom_worker.host.runtime import TICK_SECONDS


class Watchdog:
    def __init__(
        self,
        stall_seconds: float,
        lost_rank: Callable[[], str | None],
        fail_all: Callable[[TokenloomError], None],
    ) -> None:
        """`lost_rank` says how a rank of a split model has ended, if any has."""
        self.fatal_error = ""
        self._stall_seconds = stall_seconds
        self._lost_rank = lost_rank
        self._fail_all = fail_all
        self._loop = asyncio.get_running_loop()
        self._watched_step: object | None = None
        self._step_ticks = 0

    @property
    def why_unhealthy(self) -> str:
        stopped = self.fatal_error or self._step_seconds >= self._stall_seconds
        return "the worker's engine is not running" if stopped else ""

    def report_crash(self, error: Exception) -> None:
        """Any thread may call this."""
        cause = f"the engine crashed: {type(error).__name__}: {error}"
        self._loop.call_soon_threadsafe(lambda: self._die(self._lost_rank() or cause))

    def tick(self, step: object | None) -> None:
        """`step` is the model thread's `current_step`."""
        if cause := self._lost_rank():
            self._die(cause)
        self._step_ticks = self._step_ticks + 1 if step and step is self._watched_step else 0
        self._watched_step = step
        if self._step_seconds >= (limit := self._stall_seconds):
            message = f"the engine has not finished a step in {limit:g} s (--stall-timeout)"
            self._fail_all(Reason.ENGINE_STALLED.error(message))
            if self._step_seconds >= 2 * limit:  # the step will never end; a restart might help
                self.fatal_error = message

    @property
    def _step_seconds(self) -> float:
        return self._step_ticks * TICK_SECONDS

    def _die(self, cause: str) -> None:
        self.fatal_error = self.fatal_error or cause
        self._fail_all(Reason.ENGINE_CRASHED.error(self.fatal_error))

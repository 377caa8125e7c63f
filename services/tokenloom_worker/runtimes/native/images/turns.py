"""Shares the cores between the tower and the engine, which would slow each other if both ran.

The tower has threads of its own. For each of its turns, the engine's thread takes a job that only
waits. Neither side waits long, so a slow step or operation is overlapped, and stalls nothing.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tokenloom_worker.engine.thread import ModelThread

_TURN_SECONDS = 0.08  # with a step that reads a prompt, about 0.25 s between a stream's tokens
_LONGEST_TURN_SECONDS = 0.14
_LONGEST_WAIT_SECONDS = 0.2  # for a step to end


class AbandonedError(Exception):
    """No generation wants the image any more."""


class Turns:
    def __init__(self, engine: ModelThread) -> None:
        self._engine = engine
        self._queue = ThreadPoolExecutor(1, "turns")  # so that the engine steps between any two

    def take(self) -> threading.Event:
        """Waits for a turn. Set the event to end it."""
        begun, over = threading.Event(), threading.Event()
        self._queue.submit(self._arrange, begun, over)
        begun.wait()
        return over

    def _arrange(self, begun: threading.Event, over: threading.Event) -> None:
        def stand_back() -> None:
            begun.set()
            over.wait(_LONGEST_TURN_SECONDS)

        standing = self._engine.submit(stand_back)
        if not begun.wait(_LONGEST_WAIT_SECONDS):
            standing.cancel()
            begun.set()
        over.wait(_LONGEST_TURN_SECONDS)


class Pacer:
    """Keeps one encoding to its turns."""

    def __init__(self, turns: Turns, abandoned: threading.Event) -> None:
        self._turns, self._abandoned = turns, abandoned
        self._over, self._ends_at = threading.Event(), 0.0

    def pause(self) -> None:
        if self._abandoned.is_set():
            raise AbandonedError
        if time.monotonic() >= self._ends_at:
            self._over.set()
            self._over = self._turns.take()
            self._ends_at = time.monotonic() + _TURN_SECONDS

    def close(self) -> None:
        self._over.set()

"""Shows that a long task is moving, in log lines: several workers may share one terminal."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenloom_worker import resources

log = logging.getLogger(__name__)

FIRST_SECONDS, LONGEST_SECONDS = 5.0, 30.0  # between lines


@contextmanager
def reporting(task: str, state: Callable[[], str]) -> Iterator[None]:
    """Logs `state` from a thread, so that a stall shows too. A quick task logs nothing."""
    ended, started = threading.Event(), time.monotonic()

    def report() -> None:
        pause = FIRST_SECONDS
        while not ended.wait(pause):
            seconds = time.monotonic() - started
            log.info("%s: %s after %.0f s", task, state(), seconds)
            pause = min(max(FIRST_SECONDS, seconds / 8), LONGEST_SECONDS)

    (thread := threading.Thread(target=report, name="progress", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def reading(task: str, total_bytes: int) -> Iterator[None]:
    """For a task that reads files inside a library, so its progress is the process's reads."""
    before = resources.bytes_read()

    def state() -> str:
        done = resources.bytes_read() - before
        return in_bytes(done, total_bytes) if done else "still running"

    with reporting(task, state):
        yield


def in_bytes(done: float, total: float) -> str:
    unit, size = ("GiB", 2**30) if total >= 2**30 else ("MiB", 2**20)
    return f"{percent(done, total)} ({min(done, total) / size:.1f} of {total / size:.1f} {unit})"


def percent(done: float, total: float) -> str:
    return f"{int(100 * min(done, total) / max(total, 1))}%"

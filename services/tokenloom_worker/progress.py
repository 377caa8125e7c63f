"""Shows that a long task is moving, in log lines: several workers may share one terminal."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenloom_service.telemetry.logs import PROGRESS_LOG
from tokenloom_worker import resources

log = logging.getLogger(__name__)

FIRST_SECONDS, LONGEST_SECONDS = 5.0, 30.0  # between lines
_TICK_SECONDS = 1.0


@contextmanager
def reporting(task: str, state: Callable[[], str]) -> Iterator[None]:
    """Logs `state` from a thread, so that a stall shows too. A quick task logs nothing."""
    ended, started = threading.Event(), time.monotonic()

    def report() -> None:
        line_due = FIRST_SECONDS
        while not ended.wait(min(_TICK_SECONDS, FIRST_SECONDS)):
            seconds, now = time.monotonic() - started, state()
            PROGRESS_LOG.debug("%s: %s", task, now)
            if seconds >= line_due:
                log.info("%s: %s after %.0f s", task, now, seconds)
                line_due = seconds + min(max(FIRST_SECONDS, seconds / 8), LONGEST_SECONDS)
        PROGRESS_LOG.debug("")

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

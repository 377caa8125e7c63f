"""Shows that a long task is moving, in log lines: several workers may share one terminal."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tokenloom_worker import resources

log = logging.getLogger(__name__)

FIRST_SECONDS, LONGEST_SECONDS = 5.0, 30.0  # between lines


@contextmanager
def repeating(name: str, first_seconds: float, action: Callable[[], float]) -> Iterator[None]:
    """Repeats `action` on a thread while the block runs. `action` returns the next pause."""
    ended = threading.Event()

    def repeat() -> None:
        pause = first_seconds
        while not ended.wait(pause):
            pause = action()

    (thread := threading.Thread(target=repeat, name=name, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def reporting(task: str, state: Callable[[], str]) -> AbstractContextManager[None]:
    """Logs `state` from a thread, so that a stall shows too. A quick task logs nothing."""
    started = time.monotonic()

    def report() -> float:
        seconds = time.monotonic() - started
        log.info("%s: %s after %.0f s", task, state(), seconds)
        return min(max(FIRST_SECONDS, seconds / 8), LONGEST_SECONDS)

    return repeating("progress", FIRST_SECONDS, report)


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

"""Shows how far a batch is: a bar in a terminal, and plain lines in a pipe."""

import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LINE_SECONDS = 10


class Display:
    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("connecting", total=None, failed="")
        self._shown_at = -math.inf
        self._status = self._line = ""

    def tell(self, text: str) -> None:
        self._bar.console.out(text, highlight=False)

    def show(self, status: str, counts: Mapping[str, int] | None = None) -> None:
        total, failed = (counts["total"], counts["failed"]) if counts else (0, 0)
        done = counts["completed"] + failed if counts else 0
        status, failures = status.replace("_", " "), f"{failed} failed" if failed else ""
        bar, is_new = self._bar, status != self._status
        if is_new:  # or lines that were done before would count towards the speed
            bar.reset(self._task, completed=done)
        bar.update(
            self._task, description=status, total=total or None, completed=done, failed=failures
        )
        line = f"{status}: {done}/{total} {failures}".strip() if total else status
        is_due = line != self._line and time.monotonic() > self._shown_at + _LINE_SECONDS
        if bar.disable and (is_new or is_due):
            self.tell(line)
            self._shown_at, self._line = time.monotonic(), line
        self._status = status


@contextmanager
def display() -> Iterator[Display]:
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[failed]}", style="red"),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=2,  # drawing takes time from a server on the same machine
        speed_estimate_period=600,
    ) as bar:
        yield Display(bar)

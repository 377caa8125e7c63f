"""Both ends of a comparison's process, which may crash or hang without harm to the worker.

The process prints each stage as it begins, and its outcome as the last line.
"""

import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from tokenloom_service.process import describe_exit
from tokenloom_worker.checkpoint.faults import chain, one_line
from tokenloom_worker.loading.layer_check.outcome import Outcome, Verdict

log = logging.getLogger(__name__)

_STAGE = "stage: "
_DYING_SECONDS = 10  # a process that is stuck in a driver may outlast even SIGKILL


class Ended(NamedTuple):
    outcome: Outcome
    stderr: str = ""


def run(package: str, arguments: Iterable[object], limit_seconds: float) -> Ended:
    """Runs the package's `__main__`. If that prints no outcome, the verdict is UNKNOWN."""
    command = [sys.executable, "-P", "-m", package, *map(str, arguments)]
    try:
        status, *written = _communicate(command, limit_seconds)
    except OSError as error:
        return Ended(Outcome(Verdict.UNKNOWN, f"its process did not start: {one_line(error)}"))
    stdout, stderr = (data.decode(errors="replace").strip() for data in written)
    log.debug("the comparison's process wrote: %s", stderr)
    *stages, last = stdout.splitlines() or [""]
    with suppress(ValueError, LookupError, TypeError):
        if (outcome := Outcome.from_json(last)).verdict != Verdict.UNKNOWN:
            return Ended(outcome, stderr)
        return Ended(Outcome(Verdict.UNKNOWN, _in_last_stage(stages) + outcome.detail), stderr)
    detail = f"it took more than {limit_seconds:g} s"
    if status is not None:
        last_words = f" ({stderr.splitlines()[-1][:300]})" if stderr else ""
        detail = f"its process ended: {describe_exit(status)}{last_words}"
    return Ended(Outcome(Verdict.UNKNOWN, _in_last_stage([*stages, last]) + detail), stderr)


def _communicate(command: list[str], limit_seconds: float) -> tuple[int | None, bytes, bytes]:
    """The status is None if the time ran out."""
    theirs, ours = os.pipe()  # never written: it closes when this process ends
    with os.fdopen(theirs) as stdin, os.fdopen(ours, "w"):
        pipe = subprocess.PIPE
        child = subprocess.Popen(command, stdin=stdin, stdout=pipe, stderr=pipe, process_group=0)
        try:
            stdout, stderr = child.communicate(timeout=limit_seconds)
        except subprocess.TimeoutExpired as late:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, signal.SIGKILL)  # with any compiler that it has started
                child.communicate(timeout=_DYING_SECONDS)
            return None, late.stdout or b"", late.stderr or b""
    return child.returncode, stdout, stderr


def _in_last_stage(lines: list[str]) -> str:
    stages = [line.removeprefix(_STAGE) for line in lines if line.startswith(_STAGE)]
    return f"while {stages[-1]}, " if stages else ""


@contextmanager
def starting() -> Iterator[None]:
    """Wrap the process's imports in this, before it does anything else."""
    threading.Thread(target=_end_with_the_worker, daemon=True).start()
    with suppress(OSError):  # if memory runs out, Linux should kill this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.disable()  # importing torch takes seconds, and the collector would add another
    yield
    gc.freeze()
    gc.enable()


def begin(stage: str) -> None:
    """A failure is reported as "while `stage`, ..."."""
    print(f"\n{_STAGE}{stage}", flush=True)


def answer(compare: Callable[[], Outcome]) -> NoReturn:
    try:
        outcome = compare()
    except Exception as error:  # the libraries raise any type, and none proves a mismatch
        traceback.print_exc()
        first = chain(error)[-1]  # Triton's own error begins with a page of the kernel's source
        cause = "" if first is error else f" (from {one_line(first)})"
        outcome = Outcome(Verdict.UNKNOWN, f"it failed: {one_line(error)}{cause}")
    print(f"\n{outcome.to_json()}", flush=True)  # as the last line, whatever libraries printed
    os._exit(0)  # an orderly exit takes a second


def _end_with_the_worker() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)

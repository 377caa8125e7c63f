"""Runs each part in a process of its own, since a kernel that fails or hangs takes its process."""

import os
import sys
import time

from benchmarks.isolation import explain, run_alone

# By when each part must have ended, in seconds from the start. Time that one leaves goes to the
# next. Most of the first part's time is for compiling the kernels.
DEADLINES = {"correctness": 170, "equal bits": 220, "failover": 290, "speed": 420, "int8": 470}
NO_CARD = 3  # the exit status of a part which found that no part can run here


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def own_deadlines() -> dict[str, float]:
    """The interpreter borrows no card, and may share a few cores with other tests."""
    return {name: seconds * (3 if is_interpreted() else 1) for name, seconds in DEADLINES.items()}


def run_parts(commands: dict[str, list[str]], deadlines: dict[str, float]) -> list[str]:
    """Returns the names of those that failed."""
    started, failed = time.monotonic(), []
    for name, command in commands.items():
        print(f"== {name}", flush=True)
        begun = time.monotonic()
        status = run_alone(command, started + deadlines[name] - begun)
        if status == NO_CARD:
            sys.exit("nothing was run. With TRITON_INTERPRET=1, this needs no card.")
        failure = explain(status)
        verdict = f"FAILED, {failure}" if failure else "passed"
        print(f"{name}: {verdict} ({time.monotonic() - begun:.0f} s)", flush=True)
        failed += [name] if failure else []
    return failed

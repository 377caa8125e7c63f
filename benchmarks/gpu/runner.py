"""Runs each part in a process of its own, since a kernel that fails or hangs takes its process."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
# By when each part must have ended, in seconds from the start. Time that one leaves goes to the
# next. Most of the first part's time is for compiling the kernels.
DEADLINES = {"correctness": 170, "equal bits": 220, "failover": 290, "speed": 420, "int8": 470}
NO_CARD = 3  # the exit status of a part which found that no part can run here


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def own_deadlines() -> dict[str, float]:
    """The interpreter borrows no card, and may share a few cores with other tests."""
    return {name: seconds * (3 if is_interpreted() else 1) for name, seconds in DEADLINES.items()}


def run_part(command: list[str], seconds: float) -> str:
    """Returns why it failed, or "". It ends every process that the part has started."""
    # The project need not be installed.
    paths = [ROOT, ROOT / "services", ROOT / "gateway", os.environ.get("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    environment |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen(
        command, env=os.environ | environment, stdin=subprocess.DEVNULL, process_group=0
    )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        # The part then prints where it was, and its workers' logs.
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        return "it ran out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if status == NO_CARD:
        sys.exit("nothing was run. With TRITON_INTERPRET=1, this needs no card.")
    if status < 0:
        return f"its process ended with {signal.Signals(-status).name}"
    return "see above" if status else ""


def run_parts(commands: dict[str, list[str]], deadlines: dict[str, float]) -> list[str]:
    """Returns the names of those that failed."""
    started, failed = time.monotonic(), []
    for name, command in commands.items():
        print(f"== {name}", flush=True)
        begun = time.monotonic()
        failure = run_part(command, started + deadlines[name] - begun)
        verdict = f"FAILED, {failure}" if failure else "passed"
        print(f"{name}: {verdict} ({time.monotonic() - begun:.0f} s)", flush=True)
        failed += [name] if failure else []
    return failed

"""Runs a benchmark in a process group of its own, so that it can fail or hang and leave nothing."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_alone(command: list[str], seconds: float) -> int | None:
    """Returns its exit status, or None if it ran out of time."""
    # The project need not be installed.
    paths = [ROOT, ROOT / "services", ROOT / "gateway", os.environ.get("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    environment |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen(
        command, env=os.environ | environment, stdin=subprocess.DEVNULL, process_group=0
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        # It then prints where it was, and its workers' logs.
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def explain(status: int | None) -> str:
    """Why it failed, or ""."""
    if status is None:
        return "it ran out of time"
    if status < 0:
        return f"its process ended with {signal.Signals(-status).name}"
    return "see above" if status else ""

"""How long `tokenloom serve` takes to be ready with warm caches, and its memory when idle."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.mesh import quiet_cluster
from benchmarks.section import MIB, Setup, Table
from harness.cluster import TOKENLOOM


def measure(setup: Setup) -> Table:
    file = setup.gguf("1.7B", "q4_k_m")
    _, *runs = [start(file) for _ in range(1 + setup.sized(2, smoke=1))]  # the first fills caches
    seconds, resident = map(statistics.fmean, zip(*runs, strict=True))
    row = {
        "Ready after": f"**{seconds:.1f} s**",
        "The file": f"{file.stat().st_size / MIB:,.0f} MiB",
        "All processes, idle": f"{resident / MIB:,.0f} MiB",
    }
    return [row]


def start(model: Path) -> tuple[float, int]:
    """Seconds, and resident bytes."""
    with tempfile.TemporaryDirectory() as folder, quiet_cluster() as cluster:
        # So that it touches neither the user's database nor the user's own `serve`.
        private = {"XDG_DATA_HOME": folder, "XDG_RUNTIME_DIR": folder}
        command = [*TOKENLOOM, "serve", model, "--port", 0, "--grpc-port", 0]
        started, server = time.perf_counter(), cluster.start(command, env=private)
        server.logged("tokenloom is ready", 600)
        seconds, parent = time.perf_counter() - started, psutil.Process(server.process.pid)
        time.sleep(1)
        resident = sum(process.memory_info().rss for process in (parent, *parent.children(True)))
        parent.terminate()
        server.wait()
    return seconds, resident

"""How long `tokenloom serve` takes to be ready with warm caches, and its memory when idle.

[MODEL=FILE.gguf] python -m benchmarks.start [COMMAND...]
"""

import os
import statistics
import sys
import time

import psutil

from benchmarks.mesh import quiet_cluster
from harness.cluster import SMOLLM, TOKENLOOM


def start(command: list[str]) -> tuple[float, float]:
    with quiet_cluster() as cluster:
        started = time.perf_counter()
        model = os.environ.get("MODEL", SMOLLM)
        server = cluster.start([*command, "serve", model, "--port", 0, "--grpc-port", 0])
        server.logged("tokenloom is ready")
        seconds, parent = time.perf_counter() - started, psutil.Process(server.process.pid)
        time.sleep(1)
        rss = sum(process.memory_info().rss for process in (parent, *parent.children(True)))
        parent.terminate()
        server.wait()
    return seconds, rss


def main() -> None:
    runs = [start(sys.argv[1:] or TOKENLOOM) for _ in range(4)][1:]
    seconds, rss = map(statistics.median, zip(*runs, strict=True))
    print(f"ready in {seconds:.1f} s; {rss / 2**20:.0f} MiB resident in all processes")


if __name__ == "__main__":
    main()

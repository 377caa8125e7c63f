"""The peak memory of the store, the gateway and `tokenloom batch`, for a short and a long input.

    python -m benchmarks.batches [DATABASE]

The worker costs nothing. Each input has processes of its own, and by default a new SQLite file.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.mesh import cpu_seconds, quiet_cluster
from harness.batches import CHAT, line
from harness.cluster import FREE_WORKER, TOKENLOOM, Service

SIZES = (5_000, 50_000)
QUESTION = "Say whether this review is for or against. " * 10


def peak_mib(service: Service) -> float:
    """0 once it has exited."""
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(peak[1]) / 1024 if (peak := re.search(r"VmHWM:\s+(\d+)", status)) else 0


def measure(lines: int, folder: Path, database: str) -> None:
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    with source.open("wb") as file:
        for number in range(lines):
            messages = [{"role": "user", "content": f"{number}. {QUESTION}"}]
            file.write(line(number, CHAT, model="free", messages=messages, max_tokens=4))
    with quiet_cluster() as cluster:
        cluster.worker(command=FREE_WORKER)
        store = cluster.store(database or folder / "store.sqlite")
        gateway = cluster.gateway("--store", store.address)
        servers, began, command_mib = (store, gateway), time.perf_counter(), 0.0
        cpu_before = list(map(cpu_seconds, servers))
        command = cluster.start([*TOKENLOOM, "batch", source, target, gateway.url, "--fresh"])
        while command.process.poll() is None:
            command_mib = max(command_mib, peak_mib(command))
            time.sleep(0.02)
        rate = lines / (time.perf_counter() - began)
        assert command.wait() == 0, command.log
        with target.open("rb") as file:
            assert sum(1 for _ in file) == lines
        peaks = " | ".join(f"{mib:.0f}" for mib in (*map(peak_mib, servers), command_mib))
        used = (cpu_seconds(s) - before for s, before in zip(servers, cpu_before, strict=True))
        costs = " | ".join(f"{1000 * seconds / lines:.2f}" for seconds in used)
        print(f"| {lines:,} | {peaks} | {rate:,.0f} | {costs} |", flush=True)


def main() -> None:
    memory = "Store, MiB | Gateway, MiB | Command, MiB"
    print(f"| Lines | {memory} | Lines/s | Store, CPU ms a line | Gateway, CPU ms a line |")
    print("|---" * 7 + "|")
    for lines in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            measure(lines, Path(folder), "".join(sys.argv[1:2]))


if __name__ == "__main__":
    main()

"""Each rank's resident memory, and one stream's speed, as a model is split."""

import time
from collections.abc import Iterable

import psutil

from benchmarks.mesh import REAL_WORKER, peak_bytes, quiet_cluster
from benchmarks.section import MIB, Setup, Table, figure


def measure(setup: Setup) -> Table:
    return [split(ranks, setup.sized(64, smoke=2)) for ranks in (1, 3)]


def split(ranks: int, tokens: int) -> dict[str, str]:
    with quiet_cluster() as cluster:
        flags = ["--tensor-parallel", ranks, "--speculate", 0, "--weight-cache-gb", 0]
        [worker] = cluster.workers(1, *flags, command=REAL_WORKER)
        first = psutil.Process(worker.process.pid)
        processes = [first, *first.children()]
        assert len(processes) == ranks, processes
        row = {
            "Ranks": str(ranks),
            "Each once loaded": _in_mib(process.memory_info().rss for process in processes),
            "Each at its peak": _in_mib(peak_bytes(process.pid) for process in processes),
        }
        generation = cluster.client().complete("Once", max_tokens=tokens + 1, ignore_eos=True)
        next(generation)
        started = time.perf_counter()
        generation.result()
        return row | {"One stream": f"{figure(tokens / (time.perf_counter() - started))} tokens/s"}


def _in_mib(sizes: Iterable[int]) -> str:
    return ", ".join(f"{size / MIB:.0f}" for size in sizes) + " MiB"

"""Clusters for the benchmarks, from the tests' process helpers, and what their services use."""

import contextlib
import io
import re
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from harness.cluster import SMOLLM, TOKENLOOM, Cluster, Gateway, Service, eventually

WORKER = [*TOKENLOOM, "worker"]
REAL_WORKER = [*WORKER, SMOLLM]


@contextlib.contextmanager
def quiet_cluster(*flags: str) -> Iterator[Cluster]:
    """A cluster that prints its services' logs only after a failure."""
    with Cluster(*flags) as cluster:
        yield cluster
        with contextlib.redirect_stdout(io.StringIO()):
            cluster.close()


def gateway_for(cluster: Cluster, workers: Sequence[Service]) -> Gateway:
    """Starts one, and waits until it lists these workers."""
    gateway = cluster.gateway(healthy=False)
    for worker in workers:
        worker.logged("registered with", 600)  # a first start compiles kernels and packs weights
    eventually(lambda: len(gateway.workers()) == len(workers))
    return gateway


def cpu_seconds(service: Service) -> float:
    """User and system time of all its threads, and of its children."""
    parent = psutil.Process(service.process.pid)
    return sum(sum(process.cpu_times()[:2]) for process in [parent, *parent.children()])


def resident_bytes(service: Service) -> int:
    return psutil.Process(service.process.pid).memory_info().rss


def peak_bytes(pid: int) -> int:
    """The most that a process has had resident. 0 once it has exited."""
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) * 1024 if peak else 0


def allow_many_connections() -> None:
    """For this process, and the services that it goes on to start."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10_000), most_files))

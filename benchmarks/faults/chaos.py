"""The chaos test at length: a real model under deaths, pauses, starvation and hostile load."""

from benchmarks.faults.outcome import outcome_row
from benchmarks.mesh import REAL_WORKER, quiet_cluster
from benchmarks.section import Setup, Table
from harness.loads import hostile
from harness.loads.chaos import Chaos, make_requests

FLAGS = ["--name", "chaos", "--threads", 1, "--kv-cache-gb", 0.5]
TITLES = {
    "SIGKILL": "worker killed",
    "SIGTERM": "worker drained",
    "SIGSTOP": "worker frozen",
    "all paused": "all workers frozen",
    "registry": "registries restarted",
    "starved": "CPU starved",
}


def measure(setup: Setup) -> Table:
    streams, at_once, pause_seconds = setup.sized((120, 36, 4), (6, 3, 0.5), (1000, 36, 8))
    with quiet_cluster() as cluster:
        chaos = Chaos(cluster, lambda: cluster.worker(*FLAGS, command=REAL_WORKER))
        requests, loads = make_requests(streams, 32, seed=1), hostile.loads(long_tokens=2000)
        outcome = chaos.run(requests, at_once, seed=1, pause_seconds=pause_seconds, loads=loads)
    changed = [pair for pair in outcome.different if not isinstance(pair[0], Exception)]
    events = {TITLES[kind]: count for kind, count in outcome.faults.items()}
    events["hostile load"] = outcome.loads.total()
    return [outcome_row(outcome.streams, outcome.failed, changed, events)]

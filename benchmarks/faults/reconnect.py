"""How long after reconnecting to another gateway a resumable stream has its next new token."""

import statistics
import time

from benchmarks.mesh import REAL_WORKER, quiet_cluster
from benchmarks.section import Setup, Table
from harness.loads.resumable import connect, events_in

BODY = {"prompt": "Once upon a time", "ignore_eos": True, "max_tokens": 8000, "seed": 1}
# The worker may have run ahead of the lost connection, and those tokens are only replayed. So each
# reconnection reads on, and the longest wait is reported as well as the first.
EVENTS_PER_CONNECTION = 30


def measure(setup: Setup) -> Table:
    delivered, runs = setup.sized((1000, 5), smoke=(5, 1))
    with quiet_cluster() as cluster:
        cluster.workers(1, command=REAL_WORKER)
        urls = [f"{cluster.gateway().url}/v1/completions" for _ in range(2)]
        last_id, _ = read_for(urls[0], "", delivered)
        firsts, longest = [], 0.0
        for run in range(1, runs + 1):
            last_id, waits = read_for(urls[run % 2], last_id, EVENTS_PER_CONNECTION)
            firsts.append(waits[0])
            longest = max(longest, *waits)
    row = {
        "Tokens already delivered": f"{delivered:,}",
        "Next token, median": f"{statistics.median(firsts):.2f} s",
        "Longest wait": f"{longest:.2f} s",
    }
    return [row]


def read_for(url: str, last_id: str, count: int) -> tuple[str, list[float]]:
    """The last id, and the seconds before each event."""
    waits, previous = [], time.perf_counter()
    with connect(url, BODY, last_id) as response:
        assert response.status_code == 200, response.read()
        for event in events_in(response):
            now = time.perf_counter()
            waits.append(now - previous)
            previous = now
            if len(waits) == count:
                return event.id, waits
    raise AssertionError("the answer ended too soon")

"""How long after reconnecting to another gateway a resumable stream has its next new token."""

import argparse
import statistics
import string
import time
from itertools import pairwise

from benchmarks.mesh import REAL_WORKER, cpu_seconds, quiet_cluster
from harness.cluster import STUB_WORKER
from harness.resumable import connect, events_in
from harness.vocabulary import byte_ids

# The worker may have run ahead of the lost connection, and those tokens are only replayed. So each
# reconnection reads on, and reports its longest wait as well as its first.
EVENTS_A_CONNECTION = 30
REQUESTS = {
    "openai": ("/v1/completions", {"prompt": "Once upon a time", "ignore_eos": True}),
    "logprobs": ("/v1/completions", {"prompt": "Once upon a", "ignore_eos": True, "logprobs": 5}),
}


def read_for(
    url: str, body: dict[str, object], last_id: str, count: int
) -> tuple[str, list[float]]:
    """The last id, and the seconds before each event."""
    times = [time.perf_counter()]
    with connect(url, body, last_id) as response:
        assert response.status_code == 200, response.read()
        for event in events_in(response):
            times.append(time.perf_counter())
            if len(times) > count:
                return event.id, [later - earlier for earlier, later in pairwise(times)]
    raise AssertionError("the answer ended too soon")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the worker.")
    parser.add_argument("--delivered", default="100,1000,4000", help="events before reconnecting")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--request", choices=REQUESTS, default="openai")
    parser.add_argument("--stub", action="store_true", help="measures only the replay")
    options, flags = parser.parse_known_args()
    path, body = REQUESTS[options.request]
    with quiet_cluster() as cluster:
        stub = [*STUB_WORKER, "--max-model-len", "65536", "--step-seconds", "0.001"]
        [worker] = cluster.workers(1, *flags, command=stub if options.stub else REAL_WORKER)
        gateways = [cluster.gateway(), cluster.gateway()]
        urls = [gateway.url + path for gateway in gateways]
        letters = dict.fromkeys(byte_ids(string.ascii_letters), 100)  # an event for each token
        body = body | {"max_tokens": 65536} | ({"logit_bias": letters} if options.stub else {})
        last_id, position = "", 0
        for delivered in map(int, options.delivered.split(",")):
            last_id, _ = read_for(urls[0], body, last_id, max(1, delivered - position))
            position = max(position + 1, delivered) + options.runs * EVENTS_A_CONNECTION
            firsts, longest = [], []
            cpu = -sum(map(cpu_seconds, gateways)), -cpu_seconds(worker)
            for run in range(1, options.runs + 1):
                last_id, waits = read_for(urls[run % 2], body, last_id, EVENTS_A_CONNECTION)
                firsts.append(waits[0])
                longest.append(max(waits))
            cpu = cpu[0] + sum(map(cpu_seconds, gateways)), cpu[1] + cpu_seconds(worker)
            print(
                f"after {delivered}: next event in {statistics.median(firsts):.3f} s (median), "
                f"longest wait {max(longest):.3f} s. Processor time a connection: gateway "
                f"{cpu[0] / options.runs:.3f} s, worker {cpu[1] / options.runs:.3f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()

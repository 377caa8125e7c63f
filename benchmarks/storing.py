"""What storing adds to a response, on SQLite and on PostgreSQL, where tokens are free.

Requests with and without `store` take turns on one connection. The databases' files are in TMPDIR,
whose disk decides much of the result.
"""

import http.client
import json
import statistics
import tempfile
import time

from benchmarks.mesh import quiet_cluster
from benchmarks.sse_reader import prose
from harness.cluster import FREE_WORKER
from harness.postgres import Postgres

RUNS, ANSWER_TOKENS = 500, 100


def seconds_for(connection: http.client.HTTPConnection, prompt_tokens: int, store: bool) -> float:
    body = {"input": prose(prompt_tokens), "max_output_tokens": ANSWER_TOKENS, "store": store}
    time.sleep(0.005)  # each request finds the mesh asleep
    began = time.perf_counter()
    connection.request("POST", "/v1/responses", json.dumps(body).encode())
    reply = connection.getresponse().read()
    seconds = time.perf_counter() - began
    assert json.loads(reply).get("store") == store, reply
    return seconds


def measure(name: str, database: str) -> None:
    with quiet_cluster() as cluster:
        cluster.worker(command=FREE_WORKER)
        gateway = cluster.gateway("--store", cluster.store(database).address)
        connection = http.client.HTTPConnection(gateway.address)
        for tokens in (500, 25_000):
            added = [
                1000
                * (seconds_for(connection, tokens, True) - seconds_for(connection, tokens, False))
                for _ in range(RUNS)
            ]
            median, p95 = statistics.median(added), statistics.quantiles(added, n=20)[-1]
            size = len(prose(tokens)) // 1000
            print(f"{name}, {size} kB of input: adds {median:.1f} ms, and {p95:.1f} at the 95th")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        measure("SQLite", folder)
    with Postgres() as postgres:
        measure("PostgreSQL", postgres.new_database())


if __name__ == "__main__":
    main()

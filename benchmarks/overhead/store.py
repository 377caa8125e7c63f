"""What storing adds to a response, and what a batch costs, where tokens are free.

The databases' files are in TMPDIR, whose disk decides much of the result.
"""

import http.client
import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.mesh import peak_bytes, quiet_cluster
from benchmarks.overhead.sse_reader import prose
from benchmarks.section import MIB, Setup, Table
from harness.cluster import FREE_WORKER, TOKENLOOM
from harness.loads.batches import CHAT, line
from harness.postgres import Postgres

RESPONSE = {"input": prose(500), "max_output_tokens": 100}
QUESTION = "Say whether this review is for or against. " * 10


def storing(setup: Setup) -> Table:
    pairs = setup.sized(200, smoke=3)
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        databases = {"SQLite": folder, "PostgreSQL": postgres.new_database()}
        return [{"Database": name} | _added(where, pairs) for name, where in databases.items()]


def _added(database: str, pairs: int) -> dict[str, str]:
    with quiet_cluster() as cluster:
        cluster.worker(command=FREE_WORKER)
        gateway = cluster.gateway("--store", cluster.store(database).address)
        connection = http.client.HTTPConnection(gateway.address)
        added = [_respond(connection, True) - _respond(connection, False) for _ in range(pairs)]
    p95 = statistics.quantiles(added, n=20, method="inclusive")[-1]
    return {
        "Storing adds, median": f"{1000 * statistics.median(added):.1f} ms",
        "95th percentile": f"{1000 * p95:.1f} ms",
    }


def _respond(connection: http.client.HTTPConnection, store: bool) -> float:
    """Returns the seconds that it took."""
    time.sleep(0.005)  # each request finds the mesh asleep
    began = time.perf_counter()
    connection.request("POST", "/v1/responses", json.dumps(RESPONSE | {"store": store}).encode())
    reply = connection.getresponse().read()
    seconds = time.perf_counter() - began
    assert json.loads(reply).get("store") == store, reply
    return seconds


def batches(setup: Setup) -> Table:
    return [_batch(lines) for lines in setup.sized((500, 5_000), smoke=(20,))]


def _batch(lines: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder, quiet_cluster() as cluster:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("wb") as file:
            for number in range(lines):
                messages = [{"role": "user", "content": f"{number}. {QUESTION}"}]
                file.write(line(number, CHAT, model="free", messages=messages, max_tokens=4))
        cluster.worker(command=FREE_WORKER)
        store = cluster.store(Path(folder, "store.sqlite"))
        gateway = cluster.gateway("--store", store.address)
        began, command_peak = time.perf_counter(), 0
        command = cluster.start([*TOKENLOOM, "batch", source, target, gateway.url, "--fresh"])
        while command.process.poll() is None:
            command_peak = max(command_peak, peak_bytes(command.process.pid))
            time.sleep(0.02)
        rate = lines / (time.perf_counter() - began)
        assert command.wait() == 0, command.log
        assert len(target.read_bytes().splitlines()) == lines
        return {
            "Lines": f"{lines:,}",
            "Lines/s": f"{rate:,.0f}",
            "Store": f"{peak_bytes(store.process.pid) / MIB:.0f} MiB",
            "Gateway": f"{peak_bytes(gateway.process.pid) / MIB:.0f} MiB",
            "`tokenloom batch`": f"{command_peak / MIB:.0f} MiB",
        }

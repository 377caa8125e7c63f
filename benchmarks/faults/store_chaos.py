"""Streams and a batch, while workers, gateways, stores and PostgreSQL are killed."""

import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from pathlib import Path

from benchmarks.faults.chaos import FLAGS
from benchmarks.faults.outcome import outcome_row
from benchmarks.mesh import REAL_WORKER, quiet_cluster
from benchmarks.section import Setup, Table
from harness.loads.store_chaos import Answers, StoreChaos, make_lines, make_requests
from harness.postgres import Postgres

AT_ONCE, MAX_TOKENS = 24, 24
TITLES = {"connection": "connection cut", "database": "database crashed"}


def measure(setup: Setup) -> Table:
    streams, line_count, pause_seconds = setup.sized((100, 20, 4), (5, 2, 2), (1000, 200, 8))
    requests, lines = list(make_requests(streams, MAX_TOKENS)), make_lines(line_count, MAX_TOKENS)
    table, expected = [], None
    for name in ("SQLite", "PostgreSQL"):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            postgres = stack.enter_context(Postgres()) if name == "PostgreSQL" else None
            cluster = stack.enter_context(quiet_cluster())
            start_worker = partial(cluster.worker, *FLAGS, command=REAL_WORKER)
            database = postgres.new_database() if postgres else folder
            chaos = StoreChaos(cluster, start_worker, database, folder, postgres)
            expected = expected or chaos.run(requests, lines, AT_ONCE)
            got = chaos.run(requests, lines, AT_ONCE, pause_seconds)
        assert len(expected.lines) == line_count
        events = {TITLES.get(kind, f"{kind} killed"): n for kind, n in chaos.faults.items()}
        row = outcome_row(streams, *_wrong(got, expected), events)
        table.append({"Database": name, "Batch lines": str(line_count)} | row)
    return table


def _wrong(got: Answers, expected: Answers) -> tuple[list[object], list[object]]:
    """What failed, and what changed. A line that is missing or comes twice counts as changed."""
    assert not (errors := [s for s in expected.streams if isinstance(s, Exception)]), errors
    failed = [stream for stream in got.streams if isinstance(stream, Exception)]
    pairs = zip_longest(got.streams + got.lines, expected.streams + expected.lines)
    return failed, [(a, b) for a, b in pairs if a != b and a not in failed]

"""Real workers for the benchmarks, from the tests' process helpers."""

import contextlib
import io
from collections.abc import Iterator

from tests.support.cluster import SMOLLM, TOKENLOOM, Cluster

REAL_WORKER = [*TOKENLOOM, "worker", SMOLLM]


@contextlib.contextmanager
def quiet_cluster(*flags: str) -> Iterator[Cluster]:
    """A cluster that prints its services' logs only after a failure."""
    with Cluster(*flags) as cluster:
        yield cluster
        with contextlib.redirect_stdout(io.StringIO()):
            cluster.close()

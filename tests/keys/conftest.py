from contextlib import closing

import pytest

from harness.cluster import Cluster, eventually
from tests.keys.teams import ORIGIN, POOR_TEAMS, TEAMS, KeysFile, secret
from tests.support.telemetry import Collector


@pytest.fixture
def keys_file(tmp_path):
    return KeysFile(tmp_path / "keys.yaml")


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """Two models, org/small and org/big, which share the alias `either`. The default is big."""
    path = KeysFile(tmp_path_factory.mktemp("keys") / "keys.yaml").write(**TEAMS)
    with Cluster() as cluster:
        for name in ("small", "big"):
            names = f"org/{name},{name},{name}-alias,either"
            cluster.worker("--model", name, "--name", names, "--scores")
        cluster.collector = cluster.enter_context(closing(Collector()))
        cluster.env = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
        cluster.door = cluster.gateway(
            *("--keys-file", path, "--api-keys", secret("old"), "--default-model", "big"),
            *("--cors-origins", ORIGIN, "--metrics-port", 0, "--log-format", "json"),
            *("--otlp-endpoint", cluster.collector.url),
        )
        cluster.grpc = lambda name: cluster.client(cluster.door.grpc_address, token=secret(name))
        cluster.poor_team = map("poor-{}".format, range(POOR_TEAMS)).__next__
        everything = cluster.grpc("red")
        eventually(lambda: len(everything.models()) == 2)
        yield cluster

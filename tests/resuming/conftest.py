from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from harness.cluster import Cluster, eventually, free_port
from tests.keys.teams import ORIGIN, KeysFile, secret

TOKEN = "a-mesh-token"


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """Two gateways with keys, a store, and a worker with three places. Tests add other models."""
    keys = KeysFile(tmp_path_factory.mktemp("keys") / "keys.yaml")
    path = keys.write(red={}, blue={}, one={"max_concurrent": 1}, few={"models": ["a/restarted"]})
    flags = ["--keys-file", path, "--cors-origins", ORIGIN, "--default-model", "stub"]
    flags += ["--sse-ping-interval", 0.1, "--store", f"127.0.0.1:{(port := free_port())}"]
    with Cluster("--mesh-token", TOKEN) as cluster, ThreadPoolExecutor() as threads:
        cluster.worker("--max-running", 3)
        store = cluster.store(tmp_path_factory.mktemp("store"), port=port)
        gateways = list(threads.map(lambda _: cluster.gateway(*flags), range(2)))
        store.logged("ready on")
        python = cluster.client(token=TOKEN)

        def add(name, *flags):
            return cluster.worker("--model", name, *flags)

        def await_listing(name, *workers):
            """Until those workers, and no others, serve the name for every reader."""
            wanted = {worker.address for worker in workers}
            for client in (python, *through):
                eventually(lambda c=client: wanted == {w.address for w in serving(c, name)})

        def serving(client, name):
            return [w for w in client.workers() if name in w.models[0].names]

        through = [cluster.client(g.grpc_address, token=secret("red")) for g in gateways]
        yield SimpleNamespace(
            cluster=cluster,
            flags=flags,
            gateways=gateways,
            urls=[gateway.url for gateway in gateways],
            python=python,
            through=through,
            add=add,
            await_listing=await_listing,
        )

import gc
import os
import shutil
import signal
import tempfile
from importlib.metadata import version
from types import SimpleNamespace

# gRPC starts its threads again in a forked child, where they can crash before `exec`. It reads this
# once, so the programs under test keep its default.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

import grpc
import hypothesis
import pytest

from harness.cluster import SMOLLM, TOKENLOOM, Cluster
from tokenloom_worker.settings import WorkerSettings

grpc.server(None)
del os.environ["GRPC_ENABLE_FORK_SUPPORT"]
# Triton reads this when it is first imported.
if not shutil.which("nvidia-smi") or version("torch").endswith("+cpu"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Most tests compare with float32 on the CPU. Those of the GPU name their device.
os.environ.setdefault("TOKENLOOM_DEVICE", "cpu")
# No test's model belongs in the user's weight cache, whether a command or this process loads it.
os.environ["TOKENLOOM_WEIGHT_CACHE_GB"] = "0"
WorkerSettings.__init__.__kwdefaults__["weight_cache_gb"] = 0
# Nor do stored responses belong in the user's database.
_data_home = tempfile.TemporaryDirectory()
os.environ["XDG_DATA_HOME"] = _data_home.name
# `tokenloom reload` must not find a `serve` of the user's.
os.environ["XDG_RUNTIME_DIR"] = _data_home.name
# Several tests share the cores, so the threads of torch and NumPy must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# A shell's background job ignores Ctrl-C, and would pass that on to the programs under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Walking the objects of torch and the clients again and again would add seconds to their import.
gc.set_threshold(50_000)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

SLOWEST = ("test_shared_mesh.py", "test_chaos.py", "test_failover.py", "ranks/test_processes.py")


def pytest_collection_modifyitems(items):
    """Those files go first, so that no core is left to finish one of them alone."""
    items.sort(key=lambda item: not str(item.path).endswith(SLOWEST))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def mesh():
    """A registry, one stub worker and a gateway, for tests that break none of them."""
    with Cluster() as cluster:
        worker = cluster.worker("--model", "test/stub", "--scores")
        gateway = cluster.gateway("--sse-ping-interval", 0.3)
        yield SimpleNamespace(
            registry=cluster.addresses,
            worker=worker,
            brake=cluster.brake,
            gateway=gateway,
            client=cluster.client(),
            openai=gateway.openai(),
        )


@pytest.fixture(scope="session")
def smollm():
    """A gateway in front of a real model."""
    with Cluster() as cluster:
        cluster.workers(1, SMOLLM, command=[*TOKENLOOM, "worker"])
        yield cluster.gateway()


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    from harness.models.checkpoints import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("checkpoints") / "tiny")

import queue
import signal
import socket
import time

import grpc
import pytest

from harness.cluster import STUB_WORKER, eventually, free_port, listing
from harness.loads.streams import channel_to
from tokenloom.internal.rpc.security import Security
from tokenloom.v1 import registry_pb2 as pb
from tokenloom.v1.registry_pb2_grpc import RegistryServiceStub
from tokenloom_registry.service import UNPACED_LEASES
from tokenloom_worker.host import lease


class Lease:
    def __init__(self, registry, **worker):
        self.worker, self.reports = pb.Worker(**worker), queue.SimpleQueue()
        self.call = registry.Lease(iter(self.reports.get, None))
        self.call.add_done_callback(lambda _: self.reports.put(None))
        self.report()

    def report(self, running=0):
        self.worker.load.running = running
        self.worker.report_number += 1
        self.reports.put(pb.LeaseRequest(worker=self.worker))


@pytest.fixture
def registry(cluster):
    return RegistryServiceStub(cluster.enter_context(channel_to(cluster.addresses)))


def test_watchers_see_joins_loads_and_departures(registry):
    snapshots = registry.Watch(pb.WatchRequest(), timeout=30)
    assert next(snapshots) == pb.WatchResponse(warming=True)
    closing, silent = (Lease(registry, id=name, address=f"{name}.test:1") for name in "ab")
    for running in range(501):
        closing.report(running)

    seen = [next(snapshots)]
    while sorted(worker.load.running for worker in seen[-1].workers) != [0, 500]:
        seen.append(next(snapshots))
    assert len(seen) < 100  # coalesced

    silent.report()
    closing.call.cancel()
    assert [w.id for w in next(s for s in snapshots if len(s.workers) < 2).workers] == ["b"]
    assert not next(s for s in snapshots if not s.workers).warming
    with pytest.raises(grpc.RpcError, match="no report"):
        list(silent.call)


@pytest.mark.slow
def test_a_first_load_is_told_apart_from_the_workers(cluster, registry):
    """A released client takes any worker to mean that the model it asks for is unknown."""
    loading = {"stand_in": pb.STAND_IN_LOADING, "loading": pb.Loading(model="first")}
    worker, gateway, client = cluster.worker(), cluster.gateway(), cluster.client()
    front_door = RegistryServiceStub(cluster.enter_context(channel_to(gateway.grpc_address)))
    notice = Lease(registry, id="a", address="a.test:1", **loading)

    def reported_snapshot(source):
        notice.report()
        snapshot = next(source.Watch(pb.WatchRequest(), timeout=30))
        assert all(listed.models for listed in snapshot.workers)
        return snapshot

    eventually(lambda: reported_snapshot(registry).first_loads)
    eventually(lambda: reported_snapshot(front_door).first_loads)
    assert gateway.get("/mesh/workers").json()["workers"][-1]["models"] == ["first"]
    assert [listed.address for listed in client.workers()] == [worker.address]


def test_in_a_large_mesh_a_load_waits_for_the_renewal_and_a_state_does_not(
    cluster, registry, monkeypatch, caplog
):
    def listed(name):
        workers = next(registry.Watch(pb.WatchRequest(), timeout=30)).workers
        return next(worker for worker in workers if worker.id == name)

    def join(name):
        worker = pb.Worker(id=name, address=f"{name}.test:1", state=pb.WORKER_STATE_READY)
        leases = lease.Leases(cluster.registries, Security(), worker)
        cluster.callback(leases.close)
        eventually(lambda: f"as {name}.test:1" in caplog.text)
        return leases

    monkeypatch.setattr(lease, "PACED_SECONDS", 60)
    caplog.set_level("INFO", lease.log.name)
    early = join("early")
    crowd = [Lease(registry, id=f"w{n}", address=f"w{n}.test:1") for n in range(UNPACED_LEASES)]
    assert all(next(other.call).address for other in crowd)
    late = join("late")

    for leases in (late, early):
        leases.report(pb.WORKER_STATE_READY, pb.Load(running=2))
    eventually(lambda: listed("early").load.running == 2)
    assert listed("late").load.running == 0

    late.report(pb.WORKER_STATE_DRAINING, pb.Load(running=3))
    eventually(lambda: listed("late").state == pb.WORKER_STATE_DRAINING)


@pytest.mark.parametrize("address", ["0.0.0.0:9", "[::]:9", "host", "http://host:9", ""])
def test_an_address_that_nobody_can_dial_is_refused(registry, address):
    with pytest.raises(grpc.RpcError, match="cannot be dialled"):
        next(Lease(registry, id="a", address=address).call)


def test_a_model_without_a_name_is_refused_in_any_report(registry):
    at_once = Lease(registry, id="a", address="a.test:1", models=[{}])
    later = Lease(registry, id="b", address="b.test:1")
    next(later.call)
    later.worker.models.add()
    later.report()

    for refused in (at_once, later):
        with pytest.raises(grpc.RpcError, match="must each have a name"):
            next(refused.call)


def test_a_missing_host_is_taken_from_the_connection(registry):
    assert next(Lease(registry, id="a", address=":9").call).address == "127.0.0.1:9"


def test_two_workers_claiming_one_address_are_told_so(cluster):
    (first,) = cluster.workers(1)
    second, client = cluster.worker("--advertise", first.address), cluster.client()

    second.logged(f"both claim {first.address}")
    (holder,) = client.workers()
    assert holder.id in first.log
    first.kill()
    second.logged("registered with .* as")  # which is how a restarted worker gets its address back


def test_a_worker_refuses_a_wildcard_and_a_port_in_use(cluster):
    (first,) = cluster.workers(1)
    wildcard = cluster.worker("--advertise", "0.0.0.0:9")
    clash = cluster.start([*STUB_WORKER, "--port", first.port, "--model", "other"])

    assert (wildcard.wait(), clash.wait()) == (1, 1)
    assert "wildcard" in wildcard.log
    assert clash.log.startswith(f"error: cannot listen on {first.address}: port in use")


@pytest.mark.slow
def test_services_start_in_any_order_and_outlive_the_registry(cluster):
    port = free_port()
    cluster.registries = [f"localhost:{port}"]
    cluster.worker().logged("will keep trying.*UNAVAILABLE")
    gateway = cluster.gateway(healthy=False)
    assert gateway.post("/v1/completions", {"prompt": "Hi"}).status_code == 503
    registry = cluster.registry(port=port)
    eventually(lambda: gateway.get("/health").status_code == 200)
    generation = cluster.client(gateway.grpc_address).complete("Hi", max_tokens=300)

    def keeps_serving(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert gateway.post("/v1/completions", {"prompt": "Hi"}).status_code == 200
            time.sleep(0.04)

    registry.signal(signal.SIGTERM)
    keeps_serving(1)
    registry.wait()  # until its port is free
    registry = cluster.registry(port=port)
    keeps_serving(5)  # until the new registry is warm
    registry.signal(signal.SIGSTOP)
    keeps_serving(5)  # until its leases have lapsed
    registry.signal(signal.SIGCONT)
    keeps_serving(1)

    assert "joined" in registry.log
    assert len(generation.result().token_ids) == 300


@pytest.mark.slow
def test_several_registries_need_no_leader(cluster):
    registries = [cluster.registry(), cluster.registry()]
    (first,), client = cluster.workers(1), cluster.client()
    eventually(lambda: all("joined" in registry.log for registry in registries))
    assert len(client.workers()) == 1

    registries[0].kill()
    second = cluster.worker()
    first.kill()
    eventually(lambda: [worker["address"] for worker in listing(client)] == [second.address])
    registries[1].kill()

    assert len(client.complete("Hi", max_tokens=300).result().token_ids) == 300


def test_a_name_means_every_registry_that_it_resolves_to(cluster, monkeypatch):
    first = cluster.registry()
    cluster.workers(1, "--model", "one")
    second = f"127.0.0.2:{first.port}"
    cluster.registry("--host", "127.0.0.2", port=first.port)
    cluster.registries = [second]
    cluster.workers(1, "--model", "two")
    hosts, resolve = ["127.0.0.1"], socket.getaddrinfo

    def fake_dns(name, *arguments, **options):
        names = hosts if name == "registries.test" else [name]
        return [entry for host in names for entry in resolve(host, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", fake_dns)
    monkeypatch.setattr("tokenloom.internal.rpc.registries._RESOLVE_SECONDS", 0.2)
    client = cluster.client(f"registries.test:{first.port}")

    def served():
        return [model.names[0] for model in client.models()]

    eventually(lambda: served() == ["one"])
    hosts.append("127.0.0.2")
    eventually(lambda: served() == ["one", "two"])
    del hosts[0]
    eventually(lambda: served() == ["two"])

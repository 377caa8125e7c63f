"""What a worker is told about a key."""

import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from harness.cluster import Cluster
from harness.loads.streams import channel_to
from tests.keys.teams import KeysFile, bearer, complete, secret
from tokenloom.internal.rpc.callers import CALLER_METADATA
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1 import generate_pb2_grpc, model_pb2, model_pb2_grpc, registry_pb2_grpc
from tokenloom.v1.registry_pb2 import WORKER_STATE_READY, WatchResponse, Worker

TOKEN = "mesh-secret"


class Recorder(
    generate_pb2_grpc.GenerateServiceServicer,
    model_pb2_grpc.ModelServiceServicer,
    registry_pb2_grpc.RegistryServiceServicer,
):
    """A registry and a worker in one, which keeps what it is sent and refuses every generation."""

    def __init__(self):
        self.seen = queue.SimpleQueue()
        self.server = grpc.server(ThreadPoolExecutor(16))
        generate_pb2_grpc.add_GenerateServiceServicer_to_server(self, self.server)
        model_pb2_grpc.add_ModelServiceServicer_to_server(self, self.server)
        registry_pb2_grpc.add_RegistryServiceServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Watch(self, request, context):
        model = model_pb2.Model(names=["stub"], capabilities=model_pb2.Capability.values()[1:])
        worker = Worker(id="w", address=self.address, models=[model], state=WORKER_STATE_READY)
        yield WatchResponse(workers=[worker])
        ended = queue.SimpleQueue()
        if context.add_callback(lambda: ended.put(None)):
            ended.get()

    def Generate(self, requests, context):
        outbox = queue.SimpleQueue()

        def read():
            for request in requests:
                self.seen.put(request.start)
                failed = pb.Failed(code=pb.CODE_INVALID_ARGUMENT, reason="recorded")
                outbox.put(pb.GenerateResponse(events=[pb.Event(id=request.id, failed=failed)]))

        with ThreadPoolExecutor(1) as reader:
            reading = reader.submit(read)
            while not reading.done():
                try:
                    yield outbox.get(timeout=0.2)
                except queue.Empty:
                    yield pb.GenerateResponse(heartbeat=pb.Heartbeat())

    def Tokenize(self, request, context):
        self.seen.put(dict(context.invocation_metadata())[CALLER_METADATA].decode())
        return model_pb2.TokenizeResponse()


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = KeysFile(tmp_path_factory.mktemp("keys") / "keys.yaml").write(
        red={}, blue={}, batch={"min_priority": 5}, urgent={"min_priority": -5}
    )
    with Cluster("--mesh-token", TOKEN) as cluster:
        cluster.callback((recorder := Recorder()).server.stop, 0)
        cluster.registries = [recorder.address]
        flags = ("--keys-file", path, "--api-keys", f"{secret('old')},{secret('older')}")
        gateways = [cluster.gateway(*flags), cluster.gateway(*flags), cluster.gateway()]
        yield SimpleNamespace(seen=recorder.seen, gateways=gateways[:2], keyless=gateways[2])


def over_http(recorded, gateway, name, **fields):
    reply = gateway.post("/v1/completions", {"prompt": "Hi"} | fields, headers=bearer(name))
    assert reply.json()["error"]["code"] == "recorded"
    return recorded.seen.get(timeout=30)


def over_grpc(recorded, gateway, name, **fields):
    start = pb.Start(spec=pb.GenerationSpec(prompt="Hi", **fields), caller="chosen")
    with channel_to(gateway.grpc_address) as channel:
        generate = generate_pb2_grpc.GenerateServiceStub(channel).Generate
        list(generate(iter([pb.GenerateRequest(start=start)]), metadata=[*bearer(name).items()]))
    return recorded.seen.get(timeout=30)


def callers_seen(recorded, gateway, name):
    chosen = (CALLER_METADATA, b"chosen")
    gateway.post("/v1/tokenize", {"prompt": "Hi"}, headers=bearer(name) | dict([chosen]))
    with channel_to(gateway.grpc_address) as channel:
        tokenize = model_pb2_grpc.ModelServiceStub(channel).Tokenize
        tokenize(model_pb2.TokenizeRequest(prompt="Hi"), metadata=[*bearer(name).items(), chosen])
    unary = {recorded.seen.get(timeout=30) for _ in range(2)}
    return unary | {send(recorded, gateway, name).caller for send in (over_http, over_grpc)}


def test_each_key_is_one_caller_on_every_gateway_and_cannot_choose_another(recorded):
    callers = []
    for name in ("red", "blue", "old", "older"):
        [caller] = {c for g in recorded.gateways for c in callers_seen(recorded, g, name)}
        assert caller and secret(name) not in caller
        callers.append(caller)

    assert len(set(callers)) == 4
    assert callers[2].partition(":")[2] not in recorded.gateways[0].log
    assert callers_seen(recorded, recorded.keyless, "red") == {""}


def test_a_names_salt_is_the_same_on_every_gateway_and_cannot_be_forged(recorded):
    def salts(name, gateways=recorded.gateways, **fields):
        sends = (over_http, over_grpc)
        return {s(recorded, g, name, **fields).spec.cache_salt for g in gateways for s in sends}

    [red], [salted] = salts("red"), salts("red", cache_salt="mine")

    assert len({red, salted, *salts("blue"), ""}) == 4
    for stolen in (red, salted):
        assert stolen not in salts("blue", cache_salt=stolen) | salts("old", cache_salt=stolen)
        assert stolen not in salts("red", [recorded.keyless], cache_salt=stolen)
    assert salts("old", cache_salt="mine") == {"mine"}


@pytest.mark.parametrize(
    ("name", "asked", "runs_at"),
    [("batch", None, 5), ("batch", 7, 7), ("urgent", None, 0), ("urgent", -5, -5), ("old", -9, -9)],
)
def test_a_priority_within_the_keys_range_is_kept(recorded, name, asked, runs_at):
    for send in (over_http, over_grpc):
        assert send(recorded, recorded.gateways[0], name, priority=asked).spec.priority == runs_at


@pytest.mark.parametrize(("name", "asked"), [("batch", 4), ("red", -1), ("urgent", -6)])
def test_a_more_urgent_priority_is_refused_by_name(recorded, name, asked):
    reply = complete(recorded.gateways[0], name, priority=asked)

    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "priority")

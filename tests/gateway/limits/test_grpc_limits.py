"""What a gRPC caller can cost the gateway."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness.cluster import eventually, idle, load_of, settled_token_count
from harness.loads.raw_http import MIB, PeakMemory
from harness.loads.streams import RawStream, channel_to, spec, tokens_of
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub

SERVICE = "/tokenloom.v1.GenerateService"
SMALL_BUFFER = ("grpc.http2.bdp_probe", 0)  # or the client would take megabytes that nobody reads


def field(number, content):
    """A protobuf field, so that millions of entries need not be built to be sent."""
    size = pb.Grant(tokens=len(content)).SerializeToString()[1:]
    return bytes([number << 3 | 2]) + size + content


def failure(error):
    return pb.Failed.FromString(dict(error.trailing_metadata())["tokenloom-failed-bin"])


SPECS = {
    "messages": (field(4, b"\n\0" * 3 * MIB), "65536 fields"),
    "tool calls": (field(4, field(1, b"*\0" * 3 * MIB)), "65536 fields"),
    "stop strings": (field(5, b"b\0" * 500) * 6000, "65536 fields"),
    "ids": (field(3, field(1, b"\5" * MIB)) * 7, "3145728 token ids"),
    "prompt": (field(3, field(1, b"\5" * (MIB + 1))), "1048576 token ids"),
    "bytes": (field(2, b"x" * 17 * MIB), "8388608 bytes"),
}


@pytest.mark.parametrize("name", SPECS)
def test_a_costly_message_is_refused_cheaply_and_fails_alone(mesh, name):
    (raw, words), memory = SPECS[name], PeakMemory(mesh.gateway)
    commands = [
        b"\x08\x07" + field(2, field(1, raw)),
        pb.GenerateRequest(id=8, start=pb.Start(spec=spec(max_tokens=1))).SerializeToString(),
    ]

    with channel_to(mesh.gateway.grpc_address) as channel:
        refusal = channel.unary_unary(f"{SERVICE}/Complete").future(field(1, raw)).exception()
        generate = channel.stream_stream(
            f"{SERVICE}/Generate", None, pb.GenerateResponse.FromString
        )
        last = {e.id: e for response in generate(iter(commands)) for e in response.events}

    assert refusal.code() == grpc.StatusCode.INVALID_ARGUMENT and words in failure(refusal).message
    assert words in last[7].failed.message and last[8].HasField("finished")
    assert memory.added_mb < 120


def test_the_longest_chat_is_within_the_count(mesh):
    call = {"id": "c", "name": "f", "arguments": "{}"}
    turn = {"role": "assistant", "content": "x" * 50, "tool_calls": [call] * 2}
    request = pb.CompleteRequest(spec={"chat": {"messages": [turn] * 4096}})

    with channel_to(mesh.gateway.grpc_address) as channel:
        refusal = GenerateServiceStub(channel).Complete.future(request).exception()

    assert failure(refusal).reason == "context_length_exceeded"


def test_huge_health_checks_are_read_one_at_a_time(mesh):
    memory, huge = PeakMemory(mesh.gateway), field(2, bytes(12 * MIB))

    with channel_to(mesh.gateway.grpc_address) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        for call in [check.future(huge) for _ in range(20)]:
            call.exception()
        unknown = health_pb2.HealthCheckRequest(service="other")
        refusal = health_pb2_grpc.HealthStub(channel).Check.future(unknown).exception()

    assert refusal.code() == grpc.StatusCode.NOT_FOUND
    assert memory.added_mb < 150


def test_a_huge_window_that_is_never_read_pauses_its_generation(mesh):
    wanted = spec(max_tokens=4000, ignore_eos=True)
    wanted.logprobs.top = 20
    before = load_of(mesh.client, "generated_tokens")

    with RawStream(mesh.gateway.grpc_address, SMALL_BUFFER) as stream:
        stream.start(1, wanted, window=2**32 - 1)
        stream.send(1, grant=pb.Grant(tokens=2**32 - 1))
        eventually(lambda: load_of(mesh.client, "paused") == 1)
        assert settled_token_count(mesh.client) - before < 2000

    eventually(lambda: idle(mesh.client))


def test_a_window_wider_than_the_servers_own_is_kept_to(mesh):
    with RawStream(mesh.gateway.grpc_address) as stream:
        stream.start(1, spec(max_tokens=1000, ignore_eos=True), window=700)
        while len(tokens_of(stream.events[1])) < 700:
            stream.read()
        stream.await_heartbeats(1)
        assert len(tokens_of(stream.events[1])) == 700
        stream.send(1, grant=pb.Grant(tokens=300))
        assert len(tokens_of(stream.until(1))) == 1000


@pytest.mark.slow
def test_commands_wait_while_their_answers_are_not_read(mesh):
    count, refused = 80_000, pb.GenerationSpec(model="x" * 100, prompt="Hi")

    with RawStream(mesh.gateway.grpc_address, SMALL_BUFFER) as stream:
        for id_ in range(count):
            stream.start(id_, refused)
        with RawStream(mesh.gateway.grpc_address) as other:

            def has_stopped():
                unsent = stream.requests.qsize()
                other.await_heartbeats(2)
                return unsent == stream.requests.qsize()

            eventually(has_stopped, 120)
        assert stream.requests.qsize() > 0  # the transport alone buffers some 35,000
        assert stream.next(count - 1).failed.reason == "model_not_found"


def test_complete_stops_at_its_limit(mesh, cluster):
    cluster.registries = [mesh.registry]
    setup = "from tokenloom_service.rpc import generate_service as g; g.MAX_ANSWER_BYTES = 200"
    request = pb.CompleteRequest(spec=spec(max_tokens=4000, ignore_eos=True))

    with channel_to(cluster.gateway(setup=setup).grpc_address) as channel:
        failed = failure(GenerateServiceStub(channel).Complete.future(request).exception())

    assert failed.reason == "reply_too_large" and "200 bytes: call Stream" in failed.message
    eventually(lambda: idle(mesh.client))

"""The gRPC contract, on a worker and on the gateway's front door alike."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from harness.brake import STANDSTILL
from harness.cluster import eventually, idle
from harness.loads.streams import RawStream, channel_to, spec, text_of, tokens_of
from harness.models.vocabulary import BOS, ID, byte_ids
from harness.stub_worker import script
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1 import model_pb2
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub
from tokenloom.v1.model_pb2_grpc import ModelServiceStub


@pytest.fixture(params=["worker", "gateway"])
def address(mesh, request):
    return mesh.worker.address if request.param == "worker" else mesh.gateway.grpc_address


@pytest.fixture
def channel(address):
    with channel_to(address) as channel:
        yield channel


@pytest.fixture
def stream(address):
    with RawStream(address) as stream:
        yield stream


def test_the_three_calls_agree(channel, stream):
    request, stub = spec(seed=3, max_tokens=300), GenerateServiceStub(channel)

    whole = stub.Complete(pb.CompleteRequest(spec=request))
    streamed = list(stub.Stream(pb.StreamRequest(spec=request)))
    stream.start(1, request)
    events = stream.until(1)

    assert [e.WhichOneof("kind") for e in streamed] == ["accepted", *["delta"] * 300, "finished"]
    assert whole.answer.token_ids == tokens_of(streamed) == tokens_of(events)
    assert whole.answer.text == text_of(streamed) == text_of(events)
    assert whole.finished == streamed[-1].finished == events[-1].finished
    assert whole.accepted.prompt_token_ids == [BOS, *byte_ids("Hi")]


def test_a_chosen_seed_is_reported(channel):
    def complete(**parameters):
        request = pb.CompleteRequest(spec=spec(max_tokens=20, **parameters))
        return GenerateServiceStub(channel).Complete(request)

    first = complete()

    assert complete(seed=first.accepted.parameters.seed).answer == first.answer != complete().answer


def test_generations_share_a_stream_and_fail_alone(stream):
    newer = pb.GenerationSpec.FromString(spec().SerializeToString() + b"\xf8\x07\x01")
    bad = {
        "temperature": spec(temperature=float("nan")),
        "logit_bias": spec(logit_bias={271: 1}),
        "prompt": pb.GenerationSpec(prompt_token_ids={"ids": [-1]}),
        "model": pb.GenerationSpec(model="other", prompt="Hi"),
        "input": pb.GenerationSpec(),
        "spec": newer,
        "": spec("x" * 9 * 2**20),
    }
    for id_ in range(100, 140):
        stream.start(id_, spec(seed=1, max_tokens=40))
    for id_, request in enumerate(bad.values()):
        stream.start(id_, request)

    assert [stream.next(id_).failed.field for id_ in range(len(bad))] == list(bad)
    answers = {tuple(tokens_of(stream.until(id_))) for id_ in range(100, 140)}
    assert [len(answer) for answer in answers] == [40]
    assert not any(stream.events.values())


def test_any_timeout_is_usable(stream):
    stream.start(1, spec(max_tokens=1), timeout={"seconds": 2**63 - 1})
    stream.start(2, spec(script(seconds=0.05)), timeout={"seconds": -(2**63)})

    assert stream.until(1)[-1].HasField("finished")
    assert stream.until(2)[-1].failed.code == pb.CODE_DEADLINE_EXCEEDED


def test_the_gateway_forwards_no_start_that_could_break_a_shared_stream(mesh):
    with RawStream(mesh.gateway.grpc_address) as stream:
        stream.start(1, spec(), request_id="x" * 9 * 2**20)

        assert stream.next(1).failed.reason == "request_too_large"


def test_wrappers_fail_with_real_statuses(channel, mesh):
    stub = GenerateServiceStub(channel)
    with pytest.raises(grpc.RpcError) as invalid:
        next(stub.Stream(pb.StreamRequest(spec=spec("x" * 5 * 2**20))))
    with pytest.raises(grpc.RpcError) as late:
        stub.Complete(pb.CompleteRequest(spec=spec(script(seconds=0.05))), timeout=0.3)

    failed = pb.Failed.FromString(dict(invalid.value.trailing_metadata())["tokenloom-failed-bin"])
    assert invalid.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert (failed.field, failed.reason) == ("prompt", "context_length_exceeded")
    assert late.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: idle(mesh.client))


def test_cancel_timeout_and_a_reused_id_each_end_a_generation_once(stream, mesh):
    slow = spec(script(seconds=0.05))
    stream.start(1, slow)
    stream.start(2, slow, timeout={"nanos": 200_000_000})
    stream.start(3, slow)
    stream.send(1, cancel=pb.Cancel())
    stream.send(1, cancel=pb.Cancel())
    stream.start(3, slow)

    codes = [stream.until(id_)[-1].failed.code for id_ in (1, 2, 3)]

    assert codes == [pb.CODE_CANCELLED, pb.CODE_DEADLINE_EXCEEDED, pb.CODE_INVALID_ARGUMENT]
    eventually(lambda: idle(mesh.client))
    stream.await_heartbeats(1)
    assert not any(stream.events.values())


def test_a_window_is_kept_to_until_a_half_close_lifts_it(stream):
    stream.start(1, spec(seed=1, max_tokens=400), window=3)
    stream.send(1, grant=pb.Grant(tokens=2))
    while len(tokens_of(stream.events[1])) < 5:
        stream.read()
    stream.start(2, spec(seed=1, max_tokens=400))
    unlimited = stream.until(2)
    assert len(tokens_of(stream.events[1])) == 5

    stream.half_close()

    assert tokens_of(stream.until(1)) == tokens_of(unlimited)
    assert not [event for response in stream.call for event in response.events]


def test_heartbeats_go_on_during_a_long_step(stream, mesh):
    with mesh.brake(seconds=STANDSTILL):
        stream.start(1, spec(script([ID["go"]]), max_tokens=1))
        assert stream.next(1).HasField("accepted")
        stream.await_heartbeats(2)
        assert stream.notices.count("heartbeat") >= 3 and not stream.events[1]

    assert tokens_of(stream.until(1)) == [ID["go"]]


def test_an_update_applies_from_the_position_that_it_reports(stream):
    stream.start(1, spec(seed=1, stop=["go"], max_tokens=50), window=4)
    before = [stream.next(1) for _ in range(5)]
    stream.send(1, update=pb.Update(parameters={"top_p": 7}))
    stream.send(
        1,
        update=pb.Update(
            parameters={"logit_bias": {ID["go"]: 100}, "max_tokens": 7}, clear=["stop"]
        ),
    )
    stream.send(1, grant=pb.Grant(tokens=99))
    refused, applied, *after = stream.until(1)

    assert refused.updated.refusal.field == "top_p"
    assert applied.updated.position == len(tokens_of(before)) == 4
    assert tokens_of(after) == [ID["go"]] * 3
    assert after[-1].finished.reason == pb.FINISH_REASON_LENGTH


def test_a_resume_at_any_token_emits_exactly_what_follows(stream):
    said = [*byte_ids("鲸 HA 🦊"), ID["▁HA"], ID["LT"]]
    sampled = spec(seed=5, max_tokens=25, repetition_penalty=1.5, frequency_penalty=1, top_p=0.9)
    for request in (spec(script(said), stop=["HALT"]), sampled):
        stream.start(0, request)
        first, *rest = stream.until(0)
        for cut in range(len(rest)):
            resume = pb.Resume(accepted=first.accepted, token_ids=tokens_of(rest[:cut]))
            stream.start(0, request, resume=resume)
            assert stream.until(0)[1:] == rest[cut:]


def test_a_resume_is_checked(mesh):
    with RawStream(mesh.worker.address) as stream:
        stream.start(0, spec(max_tokens=1))
        accepted = stream.until(0)[0].accepted
        stream.start(1, spec(), resume=pb.Resume(accepted=accepted, token_ids=[9999]))
        stream.start(2, spec(), resume=pb.Resume(accepted=accepted, token_ids=[9, 9]))
        accepted.model_fingerprint = "other weights"
        stream.start(3, spec(), resume=pb.Resume(accepted=accepted))

        codes = [stream.next(id_).failed.code for id_ in (1, 2, 3)]

    assert codes == [pb.CODE_INVALID_ARGUMENT] * 2 + [pb.CODE_FAILED_PRECONDITION]


def test_model_service(channel):
    stub = ModelServiceStub(channel)
    (listed,) = stub.ListModels(model_pb2.ListModelsRequest()).models

    assert stub.Describe(model_pb2.DescribeRequest(model="stub")).model == listed
    assert stub.Tokenize(model_pb2.TokenizeRequest(prompt="a")).token_ids == [BOS, *byte_ids("a")]
    with pytest.raises(grpc.RpcError) as unknown:
        stub.Describe(model_pb2.DescribeRequest(model="other"))
    assert unknown.value.code() == grpc.StatusCode.NOT_FOUND


def test_every_server_has_health_and_reflection(mesh):
    for address, service in [
        (mesh.registry, "tokenloom.v1.RegistryService"),
        (mesh.worker.address, "tokenloom.v1.GenerateService"),
        (mesh.gateway.grpc_address, "tokenloom.v1.ModelService"),
    ]:
        with channel_to(address) as channel:
            health = health_pb2_grpc.HealthStub(channel)
            for name in ("", service):
                reply = health.Check(health_pb2.HealthCheckRequest(service=name))
                assert reply.status == reply.SERVING
            assert service in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_silent_call_survives_frequent_pings(mesh):
    eager = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    request = pb.CompleteRequest(spec=spec(script(seconds=1), max_tokens=7))
    with channel_to(mesh.worker.address, *eager) as channel:
        assert len(GenerateServiceStub(channel).Complete(request).answer.token_ids) == 7

"""A release and this tree share a mesh, and streams fail over between their workers."""

import json
import re
from contextlib import ExitStack
from itertools import islice

import pytest

from harness.cluster import ROOT, STUB_WORKER, TOKENLOOM, eventually
from harness.loads.streams import RawStream
from harness.models import vocabulary
from harness.models.formats import FORMATS
from tests.release.caller import outcome
from tests.release.trees import RELEASES, TreeCluster, export, require_commit
from tests.support.pictures import RED, image_part, user

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# Every answer is over 600 tokens, and a reader that stops holds a worker up well before that.
NUMBERS = {
    "type": "array",
    "items": {"type": "integer", "minimum": 100, "maximum": 999},
    "minItems": 160,
    "maxItems": 160,
}
SCHEMA = {"type": "object", "properties": {"numbers": NUMBERS}, "required": ["numbers"]}
SCHEMA |= {"additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "note", "parameters": SCHEMA, "strict": True}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "seed": 11, "temperature": 1}
CHAT |= {"reasoning_effort": "none"}  # or a random model may think until its context is full
FREE = CHAT | {"max_tokens": 700, "ignore_eos": True, "top_p": 0.9, "repetition_penalty": 1.2}
CALL = CHAT | {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
REQUESTS = [FREE, CALL, CHAT | {"json_schema": SCHEMA}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": SCHEMA}}
BODIES = [FREE, CALL, CHAT | {"response_format": FORMAT}]
RIGHT = {"truncation_side": "right"}
DELTAS = 70  # into the call's arguments

DIRECTIONS = [("old", "new"), ("new", "old")]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    require_commit(request.param)
    return export(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    from harness.models.checkpoints import save_checkpoint, tiny_model

    model = tiny_model(max_position_embeddings=4096)
    return save_checkpoint(tmp_path_factory.mktemp("checkpoints") / "tiny", model)


class SharedMesh(ExitStack):
    """One side's registry, and both sides' gateways and client libraries."""

    def __init__(self, release, scratch):
        super().__init__()
        self.sides = {"old": TreeCluster(release), "new": TreeCluster(ROOT)}
        self._go = scratch / "go"

    def open(self, registry, first_worker, *flags, command=STUB_WORKER):
        """With one worker, so that every stream begins there."""
        for side in self.sides.values():
            self.enter_context(side)
        self._registry = self.sides[registry].addresses
        for side in self.sides.values():
            side.registries = [self._registry]
        self._start_worker = lambda side: self.sides[side].workers(1, *flags, command=command)[0]
        self._first_worker = self._start_worker(first_worker)
        self.gateways = [side.gateway() for side in self.sides.values()]
        self.client = self.sides["new"].client()

    def begin_streams(self):
        """From each library, through the registry and through each gateway's gRPC port.

        Returns how many routes that makes. Each of them carries all of REQUESTS.
        """
        addresses = [self._registry, *(gateway.grpc_address for gateway in self.gateways)]
        job = {"addresses": addresses, "requests": REQUESTS, "deltas": DELTAS, "go": str(self._go)}
        self._callers = [
            side.start_helper("tests.release.caller", json.dumps(job))
            for side in self.sides.values()
        ]
        for caller in self._callers:
            caller.logged("begun")
        return len(self._callers) * len(addresses)

    def add_worker(self, side):
        worker = self._start_worker(side)
        eventually(lambda: len(self.client.workers()) == 2)
        return worker

    def kill_first_worker(self):
        self._first_worker.kill()
        self._go.touch()

    def outcomes(self):
        return [
            one for caller in self._callers for one in json.loads(caller.logged(r"ended (.*)\n")[1])
        ]


@pytest.fixture
def shared(release, tmp_path):
    with SharedMesh(release, tmp_path) as mesh:
        yield mesh


def undisturbed(client):
    free, call, structured = outcomes = [outcome(client.chat(**request)) for request in REQUESTS]
    assert len(free["token_ids"]) == FREE["max_tokens"]
    for text in (call["calls"][0][1], structured["text"]):
        assert len(json.loads(text)["numbers"]) == NUMBERS["minItems"]
    assert not any(one["inexact"] for one in outcomes)
    return outcomes


def chunks_of(cluster, gateway, body):
    reply = cluster.enter_context(gateway.stream("/v1/chat/completions", body))
    assert reply.status_code == 200, reply.read()
    return (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))


def joined(chunks):
    """Where one chunk ends and the next begins depends on timing."""
    choices = [chunk["choices"][0] for chunk in chunks]
    calls = [call["function"] for one in choices for call in one["delta"].get("tool_calls", [])]
    return {
        "text": "".join(choice["delta"].get("content") or "" for choice in choices),
        "call": "".join(call.get("name", "") + call.get("arguments", "") for call in calls),
        "finish_reason": choices[-1]["finish_reason"],
        "moved_to": [
            c["tokenloom_move"]["worker_address"] for c in chunks if "tokenloom_move" in c
        ],
    }


def assert_resumed(worker, count):
    """That many answers ended on `worker`, each after a beginning that another worker wrote."""
    eventually(lambda: len(re.findall(r" ended .* resumed_tokens=[1-9]", worker.log)) == count)


@pytest.mark.parametrize("registry", ["old", "new"])
@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_every_caller_keeps_its_tokens(shared, registry, source, target):
    """Stub workers, because only their brake can hold an HTTP stream up."""
    shared.open(registry, source)
    cluster = shared.sides[source]
    expected = undisturbed(shared.client)
    over_http = [joined(list(chunks_of(cluster, shared.gateways[0], body))) for body in BODIES]
    routes = shared.begin_streams()

    with cluster.brake(seconds=0.1):
        streams = [chunks_of(cluster, way, body) for way in shared.gateways for body in BODIES]
        survivor = shared.add_worker(target)
        beginnings = [list(islice(stream, 20)) for stream in streams]
        shared.kill_first_worker()

    answers = [joined([*first, *rest]) for first, rest in zip(beginnings, streams, strict=True)]
    assert answers == [one | {"moved_to": [survivor.address]} for one in over_http] * 2
    assert shared.outcomes() == expected * routes
    assert_resumed(survivor, len(answers) + len(expected) * routes)


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_a_real_checkpoint_keeps_its_tokens(shared, checkpoint, source, target):
    shared.open(source, source, checkpoint, "--threads", 1, command=[*TOKENLOOM, "worker"])
    expected = undisturbed(shared.client)
    routes = shared.begin_streams()
    survivor = shared.add_worker(target)
    numerics = {worker.models[0].numerics_id for worker in shared.client.workers()}

    shared.kill_first_worker()

    outcomes = shared.outcomes()
    assert_resumed(survivor, len(expected) * routes)
    if len(numerics) > 1:  # by design, once the numerics version has been raised
        assert all(one["inexact"] for one in outcomes)
        pytest.skip("the streams moved, but the numerics have changed, so their tokens may too")
    assert outcomes == expected * routes


def test_an_older_worker_refuses_what_it_would_get_wrong_and_serves_the_rest(shared):
    shared.open("new", "old")
    requests = [
        ("/v1/completions", {"prompt": "Hi"}, {"add_special_tokens": False}),
        ("/v1/embeddings", {"input": "Hi"}, {"input_type": "query"}),
        ("/v1/embeddings", {"input": "Hi"}, {"prompt_name": "query"}),
        ("/v1/completions", {"prompt": "Hi", "truncate_prompt_tokens": 2, "echo": True}, RIGHT),
        ("/v1/tokenize", {"prompt": "Hi"}, {"add_special_tokens": False}),
        ("/v1/embeddings", {"input": "Hi", "truncate_prompt_tokens": -1}, {"normalize": False}),
    ]
    post = shared.gateways[1].post

    for path, body, newer in requests:
        assert post(path, body).status_code == 200
        assert post(path, body | newer).json()["error"]["code"] == "unsupported_parameter"
    assert post("/classify", {"input": "Hi"}).json()["error"]["code"] == "unsupported_operation"
    # A gRPC caller may reach the worker with no check of ours before it.
    turns = [{"role": "user", "content": "Hi", "images": [{"data": RED}]}]
    with RawStream(shared.client.workers()[0].address) as stream:
        stream.start(1, {"chat": {"messages": turns}})
        assert stream.next(1).failed.reason == "unsupported_parameter"
    for path in ("/v1/chat/completions", "/v1/tokenize"):
        error = post(path, {"messages": user(image_part(RED))}).json()["error"]
        assert (error["code"], error["param"]) == (
            "unsupported_parameter",
            "messages[0].content[0]",
        )


@pytest.mark.parametrize("source", ["old", "new"])
def test_a_stream_stays_in_the_call_format_that_it_began_in(shared, tmp_path, source):
    """This tree finds the model's own format, where a release may give it other instructions."""
    from harness.models.checkpoints import save_checkpoint, tiny_model

    tokenizer = vocabulary.pretrained(FORMATS["xml"].template)
    folder = save_checkpoint(tmp_path / "xml", tiny_model(max_position_embeddings=4096), tokenizer)
    shared.open(source, source, folder, "--threads", 1, command=[*TOKENLOOM, "worker"])
    expected = undisturbed(shared.client)
    routes = shared.begin_streams()
    survivor = shared.add_worker("new")
    same_numerics = len({worker.models[0].numerics_id for worker in shared.client.workers()}) == 1

    shared.kill_first_worker()

    outcomes = shared.outcomes()
    assert "tool calls are in the model's own format" in survivor.log
    assert_resumed(survivor, len(expected) * routes)
    for call in outcomes[1 :: len(REQUESTS)]:
        assert len(json.loads(call["calls"][0][1])["numbers"]) == NUMBERS["minItems"]
    assert outcomes == expected * routes or not same_numerics

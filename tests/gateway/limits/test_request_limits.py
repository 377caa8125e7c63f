"""What one request can cost: its JSON, its copies and its reply."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.cluster import eventually, idle, load_of
from harness.loads.raw_http import MIB, PeakMemory
from harness.models.vocabulary import ID
from tokenloom import TokenloomError
from tokenloom.internal.rpc.callers import current_caller
from tokenloom_gateway.limits import json_input
from tokenloom_gateway.limits.lanes import Slots

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
SCORED = {"echo": True, "logprobs": 20, "max_tokens": 1}
GO = {"logit_bias": {ID["go"]: 100}}


def keyed(count, value):
    return dict.fromkeys(map(str, range(count)), value)


def events_of(response):
    lines = (line.removeprefix("data: ") for line in response.iter_lines())
    return [json.loads(line) for line in lines if line.startswith("{")]


# The route, the body, the status and some of the message.
REFUSED = {
    "arrays": (COMPLETIONS, lambda: {"prompt": [[]] * MIB}, 413, "131072 JSON arrays"),
    "objects": ("/v1/messages", lambda: {"messages": [{}] * MIB}, 413, "131072 JSON arrays"),
    "strings": ("/generate", lambda: {"inputs": ["ab"] * MIB}, 413, "524288 JSON keys"),
    "numbers": (CHAT, lambda: {"user": [1.5] * 600_000}, 413, "524288 JSON keys"),
    "ids": ("/v1/detokenize", lambda: {"tokens": [5] * 3 * MIB}, 413, "2097152 token ids"),
    "prompt": (COMPLETIONS, lambda: {"prompt": [5] * (MIB + 1)}, 400, "1048576 token ids"),
    "logit_bias": (CHAT, lambda: {"logit_bias": keyed(100_000, "x")}, 400, "4096 entries"),
    "metadata": ("/v1/responses", lambda: {"input": "", "metadata": keyed(9000, 1)}, 400, "4096"),
    "unknown": (CHAT, lambda: {"structured_outputs": keyed(100_000, 1)}, 400, "outputs.0 "),
    "schema": (
        "/generate",
        lambda: {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": " " * MIB}}},
        422,
        "524288 characters",
    ),
    "copies": (COMPLETIONS, lambda: {"prompt": ["a"] * 128, "regex": "a" * MIB}, 400, "33554432"),
    "echo": (
        COMPLETIONS,
        lambda: {"prompt": [ID["<|im_start|>"]] * 30_000, "echo": True, "n": 128},
        400,
        "33554432 characters",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_costly_body_is_refused_cheaply_and_by_its_limit(mesh, name):
    path, body, status, words = REFUSED[name]
    memory = PeakMemory(mesh.gateway)

    response = mesh.gateway.post(path, body())

    assert response.status_code == status and words in response.text
    assert memory.added_mb < 80


def test_punctuation_inside_strings_is_not_counted(mesh):
    code = '[{"a": "\\\\"}, "\\""],' * 150_000
    body = {"prompt": "Hi", "max_tokens": 1, "user": code}

    assert mesh.gateway.post(COMPLETIONS, body).status_code == 200


JSON = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('\\"[,é🦊'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('\\"{:'), inner),
)


def strings_in(value):
    if isinstance(value, dict):
        return len(value) + strings_in(list(value.values()))
    return sum(map(strings_in, value)) if isinstance(value, list) else isinstance(value, str)


@given(JSON, st.integers(1, 7), st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_large_body_is_parsed_like_a_small_one(value, piece, in_python, encoding):
    text = json.dumps(value, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_input, "INLINE_BYTES", 0)
        patch.setattr(json_input, "_COUNTED_CHARS", piece)
        patch.setattr(json_input, "_STRINGS_PER_CALL", -1 if in_python else 10**6)

        assert json_input.loads(text.encode(encoding)) == value
        assert json_input._count_strings(text) == strings_in(value)


def test_callers_take_turns_in_a_lane_and_only_the_greedy_one_is_refused():
    async def serve_all():
        slots, served = Slots(1, max_waiting=3), []

        async def use(caller):
            current_caller.set(caller)
            release = await slots.acquire()
            served.append(caller)
            await asyncio.sleep(0)
            release()

        return served, await asyncio.gather(*map(use, "aaaaabc"), return_exceptions=True)

    served, outcomes = asyncio.run(serve_all())

    assert "".join(served) == "aabcaa"
    assert isinstance(outcomes[4], TokenloomError) and outcomes[4].reason == "overloaded"


def test_a_full_lane_has_one_spare_place_for_each_new_caller_up_to_its_limit():
    async def scenario():
        slots = Slots(2, spare=2)

        async def enter(caller):
            current_caller.set(caller)
            return await slots.acquire()

        async def admitted():
            await asyncio.sleep(0)
            return [name for name, task in tasks.items() if task.done()]

        names = ("a1", "a2", "a3", "b1", "b2", "c1", "d1")
        tasks = {name: asyncio.create_task(enter(name[0])) for name in names}
        assert await admitted() == ["a1", "a2", "b1", "c1"]
        tasks.pop("a1").result()()
        assert await admitted() == ["a2", "b1", "c1", "d1"]
        tasks.pop("b1").result()()
        assert await admitted() == ["a2", "b2", "c1", "d1"]

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETIONS, {"prompt": "x" * 2000} | SCORED, "logprobs"),
        (COMPLETIONS, {"prompt": "x" * 2000, "stream": True} | SCORED, "logprobs"),
        (
            CHAT,
            {"messages": HI, "logprobs": True, "top_logprobs": 20, "ignore_eos": True},
            "top_logprobs",
        ),
    ],
)
def test_a_reply_that_must_be_too_large_is_refused_at_once(mesh, path, body, param):
    response = mesh.gateway.post(path, body | {"n": 128})

    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "reply_too_large", param)
    assert "the limit is 4194304" in error["message"]
    eventually(lambda: idle(mesh.client))


def test_a_long_reply_takes_less_memory_than_its_json_and_equals_its_stream(mesh):
    body = {"prompt": "é" * 500, "n": 16, "seed": 1} | SCORED
    memory = PeakMemory(mesh.gateway)

    whole = mesh.gateway.post(COMPLETIONS, body)

    assert memory.added_mb < 40  # as Python's objects, it would take 100
    assert whole.headers["content-type"] == "application/json" and len(whole.content) > 8 * MIB
    with mesh.gateway.stream(COMPLETIONS, body | {"n": 1}) as response:
        pieces = [event["choices"][0]["logprobs"] for event in events_of(response)]
    for name, column in whole.json()["choices"][0]["logprobs"].items():
        assert column == [cell for piece in pieces if piece for cell in piece[name]]
        assert len(column) == 1002


def test_a_long_event_arrives_whole_and_in_ascii(mesh):
    metadata = keyed(100, "é\u2028" * 500)
    body = {"input": "Hi", "max_output_tokens": 200, "metadata": metadata, "top_logprobs": 20}
    body |= {"include": ["message.output_text.logprobs"]} | GO

    with mesh.gateway.stream("/v1/responses", body) as response:
        assert response.read().isascii()
        events = events_of(response)

    streamed = [entry for event in events if "delta" in event for entry in event["logprobs"]]
    last = events[-1]["response"]
    assert last["metadata"] == metadata
    assert last["output"][0]["content"][0]["logprobs"] == streamed and len(streamed) == 200


def test_many_ids_go_out_and_come_back(mesh):
    text = "鲸 and a fox. " * 25_000

    tokens = mesh.gateway.post("/v1/tokenize", {"prompt": text}).json()
    back = mesh.gateway.post("/v1/detokenize", {"tokens": tokens["tokens"]}).json()

    assert tokens["count"] == len(tokens["tokens"]) > 300_000
    assert back["prompt"] == mesh.client.detokenize(tokens["tokens"]) and text in back["prompt"]


def test_a_whole_reply_stops_at_its_limit_and_a_stream_does_not(mesh, cluster):
    cluster.registries = [mesh.registry]
    setup = "from tokenloom_gateway.limits import answers; answers.MAX_REPLY_BYTES = 200"
    gateway = cluster.gateway(setup=setup)
    bodies = {
        COMPLETIONS: {"prompt": "Hi", "max_tokens": 150, "n": 2} | GO,
        "/v1/responses": {"input": "Hi", "max_output_tokens": 150} | GO,
        "/v1/messages": {"messages": HI, "max_tokens": 150} | GO,
        "/": {"inputs": "Hi", "parameters": {"max_new_tokens": 150, "seed": 1}},
    }

    for path, body in bodies.items():
        refusal = gateway.post(path, body)
        assert refusal.is_client_error and "the limit of 200 bytes" in refusal.text
        with gateway.stream(path, body) as response:
            events = events_of(response)
        assert len(events) >= 150 and not any(event.get("error") for event in events)
    eventually(lambda: load_of(mesh.client, "running") == 0)

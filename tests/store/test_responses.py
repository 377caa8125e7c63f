"""Stored and background responses, with OpenAI's client."""

import json
import stat

import grpc
import httpx2
import openai
import pytest

from harness import stored_mesh
from harness.cluster import DIRECT, Cluster, eventually, idle
from harness.loads import resumable
from harness.stored_mesh import ended
from harness.stub_worker import script
from harness.tools import BUSY_ANSWER, FUNCTION
from tokenloom.v1 import store_pb2
from tokenloom.v1.store_pb2_grpc import StoreServiceStub

KEYS = """
keys:
  - {name: ours, key: our-secret-key-0123}
  - {name: theirs, key: their-secret-key-01}
  - {name: one-at-a-time, key: narrow-secret-key-0, max_concurrent: 1}
  - {name: thrifty, key: thrifty-secret-key0, tokens_per_minute: 100}
"""
OURS, THEIRS = "our-secret-key-0123", "their-secret-key-01"
TOOLS = [{"type": "function", **FUNCTION}]
SAMPLED = {"model": "stub", "max_output_tokens": 12, "extra_body": {"seed": 1}}
SLOW = {"model": "stub", "input": script("x" * 500, seconds=0.05), "background": True}


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    (folder / "keys.yaml").write_text(KEYS)
    database = folder / "data" / "store.sqlite"
    if request.param == "postgres":
        database = request.getfixturevalue("postgres").new_database()
    with Cluster() as cluster:
        mesh = stored_mesh.start(cluster, database, "--keys-file", folder / "keys.yaml")
        mesh.database, mesh.client = database, cluster.client()
        yield mesh


@pytest.fixture
def client(stored):
    return stored.gateway.openai(OURS)


def as_given(response):
    return [item.model_dump(exclude_none=True) for item in response.output]


def places_left(stored):
    reply = stored.gateway.get("/v1/models", headers={"x-api-key": "narrow-secret-key-0"})
    return reply.headers["x-ratelimit-remaining-requests"]


def test_a_response_is_stored_by_default_whole_or_streamed(client):
    options = {"model": "stub", "input": script(BUSY_ANSWER), "tools": TOOLS}
    whole = client.responses.create(**options, metadata={"a": "\0 é"})
    streamed = list(client.responses.create(**options, stream=True))[-1].response

    assert whole.store and streamed.store and len(whole.output) == 4
    assert client.responses.retrieve(whole.id) == whole
    assert client.responses.retrieve(streamed.id) == streamed


def test_the_ending_that_its_own_caller_read_last_is_the_one_kept(stored):
    with grpc.insecure_channel(stored.stores[0].address) as channel:
        store = StoreServiceStub(channel)
        for owner, reply in [("a", b"lost"), ("a", b"resumed"), ("b", b"another's")]:
            response = store_pb2.StoredResponse(id="twice", request=b"{}", reply=reply)
            store.PutResponse(store_pb2.PutResponseRequest(owner=owner, response=response))
        kept = store.GetResponse(store_pb2.GetResponseRequest(owner="a", id="twice"))

    assert kept.response.reply == b"resumed"


def test_store_false_keeps_nothing(client):
    response = client.responses.create(**SAMPLED, input="Hi", store=False)

    assert not response.store
    with pytest.raises(openai.NotFoundError, match="was not stored"):
        client.responses.retrieve(response.id)


@pytest.mark.parametrize("background", [False, True])
def test_a_reference_gives_the_answer_that_the_items_themselves_do(client, background):
    question = {"role": "user", "content": script(BUSY_ANSWER)}
    first = client.responses.create(
        model="stub", input=[question], tools=TOOLS, instructions="Once", background=background
    )
    first = ended(client, first.id)
    calls = [item.call_id for item in first.output if item.type == "function_call"]
    # The stub's answer depends on every token of a prompt, unless the prompt holds a script.
    results = [{"type": "function_call_output", "call_id": c, "output": script()} for c in calls]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]

    def answer(**options):
        response = client.responses.create(**SAMPLED, tools=TOOLS, **options)
        return response.output_text, response.usage.input_tokens

    expected = answer(input=[question, *as_given(first), *results])
    assert answer(input=results, previous_response_id=first.id) == expected
    assert answer(input=[question, *references, *results]) == expected
    listed = [{"id": item.id} for item in client.responses.input_items.list(first.id)]
    assert answer(input=[*listed, *references, *results]) == expected


def test_a_conversation_is_listed_in_pages_and_outlives_its_first_turn(client):
    turns = []
    for text in ("One", "Two", "Three"):
        previous = turns[-1].id if turns else None
        turns.append(client.responses.create(**SAMPLED, input=text, previous_response_id=previous))
    client.responses.delete(turns[0].id)

    page = client.responses.input_items.list(turns[2].id, limit=2, order="asc")
    texts = [item.content[0].text for item in page]

    assert texts == ["One", turns[0].output_text, "Two", turns[1].output_text, "Three"]
    assert page.has_more and turns[2].previous_response_id == turns[1].id
    assert client.responses.input_items.list(turns[2].id).data[0].content[0].text == "Three"
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(**SAMPLED, input="Four", previous_response_id=turns[0].id)
    assert refusal.value.code == "previous_response_not_found"


def test_another_key_can_do_nothing_with_a_response(stored, client):
    ours = client.responses.create(**SAMPLED, input="Hi", background=True)
    ours, theirs = ended(client, ours.id), stored.gateway.openai(THEIRS).responses

    for attempt in (theirs.retrieve, theirs.delete, theirs.cancel, theirs.input_items.list):
        with pytest.raises(openai.NotFoundError):
            attempt(ours.id)
    with pytest.raises(openai.NotFoundError, match="input"):
        theirs.create(**SAMPLED, input=[{"id": ours.output[0].id}])
    with pytest.raises(openai.BadRequestError, match="no response"):
        theirs.create(**SAMPLED, input="Hi", previous_response_id=ours.id)
    assert client.responses.retrieve(ours.id) == ours


def test_a_background_stream_is_read_again_from_any_event(client):
    options = {"model": "stub", "input": script(BUSY_ANSWER), "tools": TOOLS}
    events = list(client.responses.create(**options, background=True, stream=True))
    id_ = events[0].response.id

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].response.status == "queued" and events[-1].response.background
    assert client.responses.retrieve(id_) == events[-1].response
    for after in (0, 2, 9, len(events) - 2, len(events) - 1):
        again = client.responses.retrieve(id_, stream=True, starting_after=after)
        assert list(again) == events[after + 1 :]
    with client.responses.stream(response_id=id_, starting_after=9) as stream:
        assert next(iter(stream)).sequence_number == 10
        assert stream.get_final_response().output_text == events[-1].response.output_text


def test_a_cancelled_response_stops_and_keeps_its_text(stored, client):
    response = client.responses.create(**SLOW)
    eventually(lambda: client.responses.retrieve(response.id).output_text)
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        client.responses.create(**SAMPLED, input="And?", previous_response_id=response.id)
    watched = client.responses.retrieve(response.id, stream=True)

    cancelled = client.responses.cancel(response.id)

    assert (response.status, cancelled.status) == ("queued", "cancelled")
    assert 0 < len(cancelled.output_text) < 500
    assert list(watched)[-1].response == cancelled == client.responses.cancel(response.id)
    eventually(lambda: idle(stored.client))


def test_deleting_a_running_response_stops_it_and_its_readers(stored, client):
    events = client.responses.create(**SLOW, stream=True)

    client.responses.delete(next(events).response.id)

    with pytest.raises(openai.APIError, match="deleted"):
        list(events)
    eventually(lambda: idle(stored.client))


def test_a_reconnection_takes_no_second_place_and_revives_nothing(stored):
    url, key = f"{stored.gateway.url}/v1/responses", "narrow-secret-key-0"
    headers = {"x-api-key": key}
    had = resumable.read(url, SLOW, headers=headers, limit=6)

    [following] = resumable.read(url, SLOW, had[-1].id, headers, limit=1)
    stored.gateway.openai(key).responses.delete(had[0].data["response"]["id"])

    assert following.data["sequence_number"] == 6
    with resumable.connect(url, SLOW, following.id, headers) as response:
        assert response.status_code == 404
    eventually(lambda: places_left(stored) == "1")


@pytest.mark.parametrize("after", [1, 1000])
def test_an_error_of_the_connection_repeats_the_last_number(stored, client, after):
    id_ = client.responses.create(**SLOW).id
    url = f"{stored.gateway.url}/v1/responses/{id_}?stream=true&starting_after={after}"
    with httpx2.stream("GET", url, headers={"x-api-key": OURS}, **DIRECT) as response:
        client.responses.delete(id_)
        lines = [line for line in response.iter_lines() if line.startswith("data: ")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]

    numbers = [after, *(event["sequence_number"] for event in events)]
    assert events[-1]["type"] == "error" and numbers[-1] == numbers[-2]


def test_an_empty_input_is_a_message_in_the_background_too(client):
    response = ended(client, client.responses.create(**SAMPLED, input="", background=True).id)

    assert response.output_text == client.responses.create(**SAMPLED, input="").output_text


def test_a_background_failure_is_kept_with_its_cause(client):
    doomed = script("abcdef", seconds=0.02, fault="nan", after=3)

    response = ended(client, client.responses.create(**SLOW | {"input": doomed}).id)

    assert response.status == "failed" and "NaN" in response.error.message


def test_the_background_is_no_way_round_a_keys_limits(stored):
    narrow = stored.gateway.openai("narrow-secret-key-0").responses
    running = narrow.create(**SLOW)
    with pytest.raises(openai.RateLimitError, match="1 at a time"):
        narrow.create(**SLOW)
    narrow.cancel(running.id)

    thrifty = stored.gateway.openai("thrifty-secret-key0")
    ended(thrifty, thrifty.responses.create(**SLOW | {"input": script("x" * 300)}).id)
    with pytest.raises(openai.RateLimitError, match="tokens per minute"):
        thrifty.responses.create(**SLOW)
    eventually(lambda: places_left(stored) == "1")


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"store": False}, 400, "background"),
        ({"input": "x" * 5000}, 400, "input"),
        ({"max_output_tokens": 0}, 400, "max_output_tokens"),
        ({"model": "other"}, 404, "model"),
        ({"input": [{"id": "msg_1"}]}, 404, "input[0]"),
        ({"previous_response_id": "\0"}, 400, "previous_response_id"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_background_request_is_refused_at_once(client, fields, status, param):
    with pytest.raises(openai.APIStatusError) as refusal:
        client.responses.create(**SLOW | fields)

    assert (refusal.value.status_code, refusal.value.param) == (status, param)


@pytest.mark.parametrize(
    ("rest", "param"),
    [
        ("?stream=true", "stream"),
        ("?starting_after=1", "starting_after"),
        ("/input_items?limit=0", "limit"),
        ("/input_items?after=msg_1", "after"),
    ],
)
def test_a_bad_query_is_refused_by_name(stored, client, rest, param):
    id_ = client.responses.create(**SAMPLED, input="Hi").id

    reply = stored.gateway.get(f"/v1/responses/{id_}{rest}", headers={"x-api-key": OURS})

    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_body_as_notepad_saves_it_is_read_back(stored, client):
    body = json.dumps({"model": "stub", "input": "Grüß", "max_output_tokens": 2, "top_p": None})
    url, headers = f"{stored.gateway.url}/v1/responses", {"x-api-key": OURS}
    id_ = httpx2.post(url, content=body.encode("utf-16"), headers=headers, **DIRECT).json()["id"]

    assert client.responses.input_items.list(id_).data[0].content[0].text == "Grüß"


@pytest.mark.parametrize(
    ("note", "limit"),
    [("x" * 3 * 2**20, "with its history"), ([[]] * 2000, "JSON arrays")],
    ids=["bytes", "values"],
)
def test_references_cannot_make_a_request_larger_than_the_limit(client, note, limit):
    big = {"type": "message", "role": "user", "content": "Hi", "note": note}
    first = client.responses.create(**SAMPLED, input=[big])
    listed = client.responses.input_items.list(first.id).first_id

    with pytest.raises(openai.APIStatusError, match=limit) as refusal:
        client.responses.create(**SAMPLED, input=[{"id": listed}] * 1000)

    assert refusal.value.status_code == 413


def test_only_the_services_user_can_read_the_files(stored, client):
    if isinstance(stored.database, str):
        pytest.skip("PostgreSQL keeps its own files")
    client.responses.create(**SAMPLED, input="Hi")
    paths = [stored.database.parent, *stored.database.parent.iterdir()]

    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600, 0o600, 0o600]
    assert f"storing in {stored.database}, for 7d" in stored.stores[0].log


def test_without_a_store_true_is_a_hint_and_the_routes_say_why(mesh):
    reply = mesh.gateway.post("/v1/responses", {"input": "Hi", "max_tokens": 1, "store": True})

    assert reply.headers["x-tokenloom-ignored"] == "store" and not reply.json()["store"]
    with pytest.raises(openai.BadRequestError, match="--database none"):
        mesh.openai.responses.retrieve(reply.json()["id"])

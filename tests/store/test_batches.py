"""/v1/batches, with OpenAI's client."""

import codecs
import gzip
import json

import openai
import pytest

from harness.cluster import eventually, idle, load_of
from harness.loads.batches import CHAT, create, ended, line, once, results, seeded, texts
from harness.stub_worker import script
from harness.tools import saying

ENDLESS = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True}
HI = {"prompt": script("Hi")}


@pytest.fixture
def client(batch_mesh):
    return batch_mesh.client("ours")


@pytest.fixture(scope="module")
def workers(batch_mesh):
    return batch_mesh.cluster.client()


def endless(count, **body):
    return b"".join(line(n, **ENDLESS, **body) for n in range(count))


def test_a_batch_gives_what_its_requests_would_in_order(either_mesh):
    client, stranger = either_mesh.client("ours"), either_mesh.client("theirs")
    expected = [
        client.completions.create(model="stub", prompt=f"Line {n}", seed=n, max_tokens=3)
        for n in range(10)
    ]

    made = create(client, seeded(10, model="stub", max_tokens=3), metadata={"night": "1"})
    client.files.delete(made.input_file_id)

    (output, errors), batch = results(client, made), ended(client, made)
    assert texts(output) == [(str(n), reply.choices[0].text) for n, reply in enumerate(expected)]
    assert errors == [] and batch.error_file_id is None and batch.metadata == {"night": "1"}
    assert {(row["response"]["status_code"], row["error"]) for row in output} == {(200, None)}
    assert (made.status, batch.status) == ("validating", "completed")
    assert batch.request_counts.to_dict() == {"total": 10, "completed": 10, "failed": 0}
    assert batch.usage.total_tokens == sum(reply.usage.total_tokens for reply in expected)
    assert made.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    assert client.batches.cancel(batch.id) == batch == client.batches.list().data[0]
    assert batch not in stranger.batches.list()
    for call in (stranger.batches.retrieve, stranger.batches.cancel):
        with pytest.raises(openai.NotFoundError, match="another API key"):
            call(batch.id)
    with pytest.raises(openai.NotFoundError, match="there is no file"):
        stranger.batches.create(
            input_file_id=batch.output_file_id, endpoint=CHAT, completion_window="24h"
        )


def test_chats_embeddings_and_responses(batch_mesh):
    client = batch_mesh.client("lister")
    bodies = {
        CHAT: {"messages": saying("Hé")},
        "/v1/embeddings": {"input": ["a", "b"]},
        "/v1/responses": {"input": script("Ho"), "store": True},
    }

    made = [create(client, line("a", url, **body), url) for url, body in bodies.items()]

    chat, vectors, response = (results(client, b)[0][0]["response"]["body"] for b in made)
    direct = client.embeddings.create(model="stub", input=["a", "b"], encoding_format="float")
    assert chat["choices"][0]["message"]["content"] == "Hé"
    assert vectors["data"] == direct.to_dict()["data"]
    assert response["output"][0]["content"][0]["text"] == "Ho" and response["store"] is False
    listed = list(client.batches.list(limit=2))
    assert [batch.id for batch in listed] == [batch.id for batch in reversed(made)]
    assert [batch.usage.total_tokens for batch in listed] == [
        body["usage"]["total_tokens"] for body in (response, vectors, chat)
    ]
    for file in client.files.list():
        client.files.delete(file.id)


def test_a_bad_line_fails_alone_with_the_number_that_an_editor_shows(either_mesh):
    client = either_mesh.client("ours")
    bad = [
        (b'{"custom_id": "cut', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"custom_id": "caf\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "nests too deeply"),
        (b"[" + b"[]," * 200_000 + b"[]]", "131072 arrays"),
        (line("long", prompt="x" * 9 * 2**20), "longer than the limit of 8388608 bytes"),
        (line("", **HI), "custom_id is required"),
        (line("a\0", **HI), "control characters"),
        (line("é" * 300, **HI), "custom_id is longer"),
        (line("first", **HI), "custom_id repeats that of line 1"),
        (line("url", CHAT, **HI), "url must be the batch's endpoint, /v1/completions"),
        (line("get", **HI).replace(b"POST", b"GET"), "method must be POST"),
        (b'{"custom_id": "bare"}', "body is required"),
        (line("stream", stream=True, **HI), "body.stream is not supported"),
        (line("empty"), "prompt is required"),
        (b'{"custom_id": "half", "body": {"prompt": "\\ud800"}}', "lone surrogate"),
        (line("hot", top_p=2, **HI), "top_p must be between"),
        (line("typo", model="stob", **HI), "model 'stob' is not served"),
        (line("nul", model="a\0", **HI), "is not served"),
    ]
    lines = [codecs.BOM_UTF8 + line("first", **HI), b"", b" \t", *(text for text, _ in bad)]
    last = line("l\u2028ast", prompt=script("H\u2028\x85i"))
    content = b"\r\n".join(text.rstrip(b"\n") for text in [*lines, last])

    output, errors = results(client, batch := create(client, content))

    assert texts(output) == [("first", "Hi"), ("l\u2028ast", "H\u2028\x85i")]
    for number, (row, (_, problem)) in enumerate(zip(errors, bad, strict=True), 4):
        assert row["line"] == number and row["error"]["message"].startswith(f"line {number}: ")
        assert problem in row["error"]["message"]
    assert errors[-3]["response"]["status_code"] == 400
    assert errors[-3]["response"]["body"]["error"]["param"] == "top_p"
    counts = ended(client, batch).request_counts
    assert (counts.total, counts.failed) == (len(bad) + 2, len(bad))


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"\n\r\n", "empty_file"),
        (gzip.compress(line("a", **HI)), "invalid_file_format"),
    ],
    ids=["blank", "gzip"],
)
def test_an_unusable_file_fails_the_batch(client, content, code):
    batch = ended(client, create(client, content))

    assert (batch.status, batch.errors.data[0].code) == ("failed", code)
    assert batch.failed_at and not (batch.output_file_id or batch.error_file_id)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endpoint": "/v1/moderations"}, "endpoint must be one of"),
        ({"completion_window": "31d"}, "completion_window must be a time"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata may have 16"),
        ({"output_expires_after": {"seconds": 10**6}}, "output_expires_after.seconds may be"),
    ],
)
def test_a_bad_request_names_its_field(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        create(client, line("a", **HI), **options)


def test_cancelling_keeps_the_results_so_far_and_frees_the_worker(client, workers):
    expiry = {"anchor": "created_at", "seconds": 3600}
    slowly = script(seconds=0.03)
    content = line("quick", **HI) + line("slow", **ENDLESS | {"prompt": slowly})
    batch = create(client, content, output_expires_after=expiry)
    once(client, batch, lambda now: now.request_counts.completed)

    assert client.batches.cancel(batch.id).status == "cancelling"

    output, (unanswered,) = results(client, batch)
    assert texts(output) == [("quick", "Hi")] and unanswered["error"]["code"] == "batch_cancelled"
    batch = ended(client, batch)
    assert batch.status == "cancelled" and batch.cancelled_at
    file = client.files.retrieve(batch.output_file_id)
    assert file.expires_at == file.created_at + 3600
    eventually(lambda: idle(workers))


def test_a_batch_fills_the_worker_and_starves_no_other_key(batch_mesh, workers):
    client, other = batch_mesh.client("ours"), batch_mesh.client("theirs")
    with batch_mesh.cluster.brake(seconds=0.02):
        batch = create(client, endless(200, n=2))
        eventually(lambda: load_of(workers, "running") == 64)
        assert load_of(workers, "waiting") == 0

        assert texts(results(other, create(other, line("a", **HI)))[0]) == [("a", "Hi")]

        assert client.batches.cancel(batch.id).request_counts.completed == 0
    assert ended(client, batch).request_counts.failed == 200


def test_lines_wait_while_requests_use_every_slot(batch_mesh, workers):
    client, other = batch_mesh.client("ours"), batch_mesh.client("theirs")
    options = {"prompt": "Hi", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    with (
        batch_mesh.cluster.brake(seconds=0.03),
        client.completions.create(model="stub", n=64, stream=True, **options),
    ):
        batch = create(client, seeded(10, max_tokens=1))
        eventually(lambda: load_of(workers, "waiting") == 10)
        # Another key always gets a slot. By its end, lines as urgent as requests would have run.
        ended(other, create(other, seeded(2, max_tokens=1)))
        assert client.batches.retrieve(batch.id).request_counts.completed == 0

    assert ended(client, batch).request_counts.completed == 10


def test_a_batch_leaves_half_of_its_keys_limits(batch_mesh, workers):
    narrow, thrifty = batch_mesh.client("narrow"), batch_mesh.client("thrifty")
    costly = create(thrifty, b"".join(line(n, prompt="x" * 200, max_tokens=1) for n in range(20)))
    once(thrifty, costly, lambda now: now.request_counts.completed >= 2)
    with batch_mesh.cluster.brake(seconds=0.02):
        batch = create(narrow, endless(10, n=2))
        eventually(lambda: load_of(workers, "running") >= 2)

        for client in (narrow, thrifty):
            assert client.completions.create(model="stub", **HI).choices[0].text == "Hi"

        assert load_of(workers, "running", "waiting") <= 3
        narrow.batches.cancel(batch.id)
    assert thrifty.batches.cancel(costly.id).request_counts.completed < 20
    assert ended(narrow, batch).status == ended(thrifty, costly).status == "cancelled"


def test_a_line_cannot_use_a_model_that_its_key_cannot(batch_mesh):
    client = batch_mesh.client("elsewhere")

    output, (row,) = results(client, create(client, line("a", model="stub", **HI)))

    assert not output and row["error"]["code"] == "model_not_found"


@pytest.mark.slow
def test_a_removed_key_fails_the_remaining_lines_by_name(batch_mesh):
    client, keys = batch_mesh.client("leaver"), batch_mesh.keys.read_text()

    def status():
        headers = {"authorization": f"Bearer {client.api_key}"}
        return batch_mesh.gateway.get("/v1/batches", headers=headers).status_code

    with batch_mesh.cluster.brake(seconds=45):
        batch = create(client, seeded(80, max_tokens=2))
        once(client, batch, lambda now: now.status == "in_progress")
        batch_mesh.keys.write_text(keys.partition("  - {name: leaver")[0])
        eventually(lambda: status() == 401)
    batch_mesh.gateway.logged(f"{batch.id.removeprefix('batch_')}_80\\b.*invalid_api_key")
    batch_mesh.keys.write_text(keys)
    eventually(lambda: status() == 200)

    output, errors = results(client, batch)

    assert len(output) + len(errors) == 80
    assert "API key that made this batch has been removed" in errors[-1]["error"]["message"]


def test_a_repeated_id_is_found_across_the_steps_of_validation(client):
    filler = b"".join(json.dumps({"custom_id": str(n)}).encode() + b"\n" for n in range(1100))

    output, errors = results(client, create(client, line("a", **HI) + filler + line("a", **HI)))

    assert len(output) == 1 and [row["line"] for row in errors] == list(range(2, 1103))
    assert errors[-1]["error"]["code"] == "duplicate_custom_id"

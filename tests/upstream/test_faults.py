"""Errors, retries, broken streams, limits and health."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from harness import stub_worker
from harness.cluster import eventually
from harness.loads.streams import RawStream
from tests.support.upstreams.scripted_upstream import CUT, DONE, Status, chunk, saying
from tokenloom import TokenloomError
from tokenloom.v1 import generate_pb2 as pb

HI = [{"role": "user", "content": "Hi"}]
NEVER = threading.Event()
PAGE = "<html><head><title>502 Bad Gateway</title></head><body><h1>nginx</h1></body></html>"


def error(message, **details):
    return {"error": {"message": message, **details}}


@pytest.mark.parametrize(
    ("reply", "status", "code", "words"),
    [
        (Status(400, error("over the context size")), 400, "context_length_exceeded", "over the"),
        (Status(400, error("bad role")), 400, "upstream_refused", "HTTP 400: bad role"),
        (Status(422, {"detail": "no such field"}), 400, "upstream_refused", "no such field"),
        (Status(401, error("wrong key")), 503, "upstream_unauthorized", "--upstream-api-key"),
        (Status(404, {"error": "model gone"}), 503, "upstream_not_found", "HTTP 404: model gone"),
        (Status(429, error("slow down")), 429, "overloaded", "slow down"),
        (Status(500, "out of memory"), 503, "upstream_failed", "HTTP 500: out of memory"),
        (Status(502, PAGE), 503, "upstream_failed", "HTTP 502: 502 Bad Gateway"),
        (Status(200, PAGE), 503, "upstream_failed", "not in OpenAI's form: 502 Bad"),
        ([error("bad schema", code=400), DONE], 400, "upstream_refused", "bad schema"),
        ([b'error: {"message": "no slot"}\n\n'], 503, "upstream_failed", "failed: no slot"),
        ([chunk(role="assistant"), CUT], 503, "upstream_failed", "closed the connection"),
    ],
)
def test_an_error_keeps_its_words_and_gets_our_status(site, plain, reply, status, code, words):
    plain.server.reply = reply

    answer = site.http.post("/v1/chat/completions", {"model": plain.name, "messages": HI})

    assert (answer.status_code, answer.json()["error"]["code"]) == (status, code)
    assert words in answer.json()["error"]["message"]
    assert len(plain.server.seen) == 1


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([CUT], "closed the connection"),
        ([], "before the answer had a finish reason"),
        ([DONE], "before the answer had a finish reason"),
        ([error("CUDA fault"), DONE], "CUDA fault"),
        ([chunk(finish="abort"), DONE], "finish reason abort"),
        ([b"data: {broken\n\n"], "not in OpenAI's form"),
    ],
)
def test_a_broken_stream_ends_in_an_error_in_every_dialect(site, plain, steps, cause):
    def breaks(stream, raised):
        with pytest.raises(raised, match=cause):
            for event in stream:
                if "Half" in str(event):
                    fault.set()
        assert fault.is_set()
        fault.clear()

    fault, body = threading.Event(), {"model": plain.name, "stream": True}
    plain.server.reply = [chunk("Half"), fault, *steps]

    breaks(site.openai.chat.completions.create(**body, messages=HI), openai.APIError)
    breaks(site.openai.responses.create(**body, input="Hi"), openai.APIError)
    messages = site.http.anthropic().messages
    breaks(messages.create(**body, messages=HI, max_tokens=9), anthropic.APIError)
    breaks(site.python.chat("Hi", model=plain.name), TokenloomError)
    assert len(plain.server.seen) == 4


def test_a_cut_after_the_finish_reason_loses_nothing(site, plain):
    cut = threading.Event()
    plain.server.reply = [chunk("Whole", finish="stop"), cut, CUT]
    generation = site.python.chat("Hi", model=plain.name)
    cut.set()

    assert generation.result().text == "Whole"


def test_a_refusal_that_follows_acceptance_visits_each_replica_once(site, ending):
    def late_and_without_logprobs(body):
        threading.Timer(0.6, (time_is_up := threading.Event()).set).start()
        return [time_is_up, *saying("Hello")]

    model = site.scripted(ending, replicas=2)
    for server in model.servers:
        server.reply = late_and_without_logprobs

    with pytest.raises(TokenloomError, match="logprobs is not supported"):
        site.python.chat("Hi", model=model.name, logprobs=0, timeout=30).result()
    assert [len(server.seen) for server in model.servers] == [1, 1]


def test_a_server_that_is_silent_only_while_it_works_stays_in_service(site, ending):
    model, done = site.scripted(ending), threading.Event()
    listing, model.server.reply = model.server.listing, [done, *saying("Hello")]
    generation = site.python.chat("Hi", model=model.name)
    model.server.listing, probes = [done], model.server.probes

    eventually(lambda: model.server.probes >= probes + 2)  # so the first has timed out
    assert "unhealthy" not in model.worker.log
    model.server.listing = listing
    done.set()
    assert generation.result().text == "Hello"


def test_what_has_sent_nothing_moves_and_what_has_ends(site, ending):
    model = site.scripted(ending, replicas=3)
    by_address = {w.address: (w, s) for w, s in zip(model.workers, model.servers, strict=True)}

    def script(*first_replies):
        replies = iter(first_replies)
        for server in model.servers:
            server.reply = lambda _: next(replies, saying("Whole"))

    script(Status(500, "broken"), [chunk(role="assistant"), CUT])
    assert site.python.chat("Hi", model=model.name).result().text == "Whole"
    assert [len(server.seen) for server in model.servers] == [1, 1, 1]

    script([chunk("Half"), error("CUDA fault")])  # none of which an unstreamed reply has sent
    whole = site.openai.chat.completions.create(model=model.name, messages=HI)
    assert whole.choices[0].message.content == "Whole"

    script([NEVER])
    accepted = site.python.chat("Hi", model=model.name)
    by_address[accepted.accepted.worker_address][1].close()
    assert (accepted.result().text, accepted.moves[0].position) == ("Whole", 0)

    script([NEVER], [chunk("Half"), NEVER])
    stream = site.openai.chat.completions.create(model=model.name, messages=HI, stream=True)
    by_address.pop(stream.response.headers["x-tokenloom-worker"])[0].kill()
    _, moved = next(stream), next(stream)
    assert moved.choices[0].delta.content == "Half"
    by_address[moved.tokenloom_move["worker_address"]][0].kill()
    with pytest.raises(openai.APIError, match="cannot be resumed") as failure:
        next(stream)
    assert failure.value.code == "stream_broken"


def test_mixed_replicas_each_take_what_they_can(site, ending):
    model = site.scripted(ending)
    native = site.worker("--model", model.name)
    site.await_state(native, "ready")

    def writers(**options):
        started = (
            site.python.chat("Hi", model=model.name, max_tokens=1, **options) for _ in range(4)
        )
        return {g.accepted.worker_address for g in started if g.result()}

    assert writers() == {native.address, model.worker.address}
    assert writers(top_k=3) == {native.address}
    assert all(site.python.tokenize("Hi", model=model.name) for _ in range(4))
    assert site.python.describe(model.name).context_length == 4096

    model.server.reply = lambda body: saying("Outside") if "seed" in body else Status(429, "full")
    generation = site.python.chat(stub_worker.script(fault="hang"), model=model.name)
    native.kill()
    assert generation.result().text == "Outside"


def test_a_stalled_reader_holds_back_its_upstream_request_and_no_other(site, ending):
    model = site.scripted(ending, "--reader-timeout", 3, "--max-running", 1)
    flood = [chunk("x" * 2**16)] * 2000  # 128 MB
    model.server.reply = lambda body: saying("Next") if "seed" in body else flood

    with RawStream(model.worker.address) as stream:
        stream.start(1, pb.GenerationSpec(chat=pb.Chat(messages=HI)), window=3)
        stream.next(1)
        assert site.python.chat("Hi", model=model.name, seed=1).result().text == "Next"
        assert model.server.connections
        *deltas, last = stream.until(1)

    assert (len(deltas), last.failed.reason) == (3, "reader_stalled")
    eventually(lambda: not model.server.connections)
    assert model.server.sent_steps < 500  # what the sockets' buffers hold


def test_admission_is_the_only_limit_and_a_drain_finishes_all(site, ending):
    model = site.scripted(ending, "--max-running", 120, "--max-waiting", 1)
    go_on = threading.Event()
    model.server.reply = [chunk("One"), go_on, *saying(" two")]
    generations = [site.python.chat("Hi", model=model.name) for _ in range(120)]
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(site.python.chat, "Hi", model=model.name)
        # Both in one report, since each of the 120 may have been listed as waiting for a moment.
        eventually(lambda: site.listed(model.worker).items() >= {("running", 120), ("waiting", 1)})
        assert len(model.server.connections) == 120
        with pytest.raises(TokenloomError, match="overloaded"):
            site.python.chat("Hi", model=model.name)

        model.worker.signal(signal.SIGTERM)
        site.await_state(model.worker, "draining")
        go_on.set()

        assert {g.result().text for g in [*generations, queued.result()]} == {"One two"}
    assert model.worker.wait() == 0


def test_silence_times_out_and_a_wait_behind_others_does_not(site, ending):
    model = site.scripted(ending, "--stall-timeout", 1)
    its_turn = threading.Event()

    def steadily(_):
        for _ in range(15):
            yield chunk(".")
            NEVER.wait(0.1)
        its_turn.set()
        while not NEVER.wait(0.1):
            yield b": keep-alive\n\n"

    model.server.reply = [its_turn, *saying("At last")]
    behind = site.python.chat("Hi", model=model.name)
    model.server.reply = steadily
    with pytest.raises(TokenloomError, match=r"sent nothing for 1 s \(--stall-timeout\)"):
        site.python.chat("Hi", model=model.name).result()

    assert behind.result().text == "At last"
    eventually(lambda: not model.server.connections)

"""Without a tokenizer, plain text is resumed by continuing it, and anything else fails."""

import itertools
import threading
from contextlib import ExitStack, closing

import openai
import pytest

from harness.loads.streams import RawStream
from tests.support.upstreams import scripted_engines
from tests.support.upstreams.scripted_engines import ANSWER, PROMPT, PROMPT_TOKENS, TOKENS
from tests.support.upstreams.scripted_upstream import DONE, ScriptedUpstream, Status, chunk, saying
from tokenloom import TokenloomError
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.runtimes.upstream.translation.continuation import Seam

HI = [{"role": "user", "content": "Hi"}]
NEVER = threading.Event()
# Unlike a dropped connection, an event cannot overtake the chunks before it.
CRASH = {"error": {"message": "EngineCore died"}}
ENGINES = ["vllm", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sglang", "llamacpp"))]


@pytest.fixture(scope="module")
def pair_of(site):
    """Two replicas in front of an engine of some kind, started when they are first needed."""
    with ExitStack() as stack:
        started = {}

        def pair_of(kind):
            if kind not in started:
                listed = {"owned_by": kind, "routes": ["completions"]}
                started[kind] = site.scripted(stack, replicas=2, **listed)
                started[kind].engine = getattr(scripted_engines, kind)
            return started[kind]

        yield pair_of


def script(model, *replies):
    """A number stands for an engine that dies after so many chunks. Returns the bodies to come."""
    replies, bodies = iter(replies), []

    def reply(body):
        bodies.append(body)
        planned = next(replies, None)
        if isinstance(planned, int):
            return [*model.engine(body)[:planned], CRASH]
        return planned or model.engine(body)

    for server in model.servers:
        server.reply = reply
    return bodies


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens


@pytest.mark.parametrize("kind", ENGINES)
def test_a_chat_is_whole_wherever_it_breaks(site, pair_of, kind):
    model = pair_of(kind)
    for chunks in range(1, 10 if kind == "vllm" else len(TOKENS)):
        bodies = script(model, chunks)

        generation = site.python.chat("Hi", model=model.name)
        result = generation.result()

        assert (result.text, result.finish_reason, result.inexact) == (ANSWER, "end_token", True)
        # Whitespace that was withheld from vLLM is sampled again.
        assert result.usage.prompt_tokens == PROMPT_TOKENS
        assert 0 <= result.usage.completion_tokens - len(TOKENS) <= (kind == "vllm")
        assert [move.position for move in generation.moves] == [chunks * (1 + (kind == "vllm"))]
        assert len(bodies) == 2


def test_a_reconnection_continues_the_text(site, pair_of):
    model = pair_of("vllm")
    asked = {"messages": HI, "stream_options": {"continuous_usage_stats": True}}
    bodies = script(model, [*model.engine(asked)[:3], NEVER])
    with site.python.chat("Hi", model=model.name, resumable=True) as first:
        had = "".join(delta.text for delta in itertools.islice(first, 3))
        second = site.python.chat("Hi", model=model.name, last_event_id=first.last_event_id)

    assert had + "".join(delta.text for delta in second) == ANSWER
    assert bodies[1]["messages"][-1]["content"].strip() == had.strip()


@pytest.mark.parametrize("kind", ENGINES)
def test_limits_hold_across_the_seam(site, pair_of, kind):
    model = pair_of(kind)
    three = 3 if kind == "vllm" else 6  # chunks for six tokens

    script(model, three)
    result = site.python.chat("Hi", model=model.name, max_tokens=10).result()
    assert (result.text, result.finish_reason) == ("".join(TOKENS[:10]), "length")
    assert counts(result.usage) == (PROMPT_TOKENS, 10)

    bodies = script(model, three)
    result = site.python.chat("Hi", model=model.name, max_tokens=6).result()
    assert (result.text, result.finish_reason) == ("".join(TOKENS[:6]), "length")
    assert (counts(result.usage), len(bodies)) == ((PROMPT_TOKENS, 6), 1)

    script(model, three)
    result = site.python.complete(PROMPT, model=model.name).result()
    assert result.text == "".join(TOKENS[: None if kind == "llamacpp" else 16])

    for keep in (False, True):
        script(model, three)
        stopped = site.python.chat("Hi", model=model.name, stop="1. P", include_stop_text=keep)
        result = stopped.result()
        assert (result.text, result.stop) == ("Two fruits:\n\n" + "1. P" * keep, "1. P")
        assert result.inexact


@pytest.mark.parametrize("kind", ENGINES)
def test_a_callers_own_beginning_is_extended(site, pair_of, kind):
    model = pair_of(kind)
    bodies = script(model, 2)
    messages = [*HI, {"role": "assistant", "content": "Two fruits"}]

    result = site.python.chat(messages, model=model.name, continue_final_message=True).result()

    assert result.text == ANSWER.removeprefix("Two fruits")
    assert [turn["role"] for turn in bodies[1]["messages"]] == ["user", "assistant"]


def test_an_undisturbed_answer_is_exact_and_min_tokens_is_kept(site, pair_of):
    model = pair_of("vllm")
    script(model)
    assert not site.python.chat("Hi", model=model.name).result().inexact

    bodies = script(model, 3)
    site.python.chat("Hi", model=model.name, min_tokens=8).result()
    assert [body["min_tokens"] for body in bodies] == [8, 2]


@pytest.mark.slow
def test_every_dialect_goes_on_and_so_does_a_client_behind_a_gateway(site, pair_of):
    model = pair_of("vllm")
    body = {"model": model.name, "stream": True}

    script(model, 3)
    chunks = list(site.openai.chat.completions.create(**body, messages=HI))
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == ANSWER
    assert [c.tokenloom_move["position"] for c in chunks if hasattr(c, "tokenloom_move")] == [6]

    script(model, 3)
    *_, last = site.openai.responses.create(**body, input="Hi")
    assert last.response.output_text == ANSWER

    script(model, 3)
    messages = site.http.anthropic().messages
    with messages.stream(model=model.name, messages=HI, max_tokens=99) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.usage.output_tokens) == (ANSWER, len(TOKENS))

    script(model, 3)
    result = site.client(site.http.grpc_address).chat("Hi", model=model.name).result()
    assert (result.text, result.inexact) == (ANSWER, True)


def test_text_that_follows_reasoning_is_continued_with_thinking_off(site, pair_of):
    model = pair_of("vllm")
    begun = [chunk(reasoning="Easy."), chunk("Two"), CRASH]
    bodies = script(model, begun)

    result = site.python.chat("Hi", model=model.name, reasoning_effort="high").result()

    assert (result.reasoning, result.text) == ("Easy.", ANSWER)
    assert result.usage.completion_tokens == len(TOKENS) + 1
    assert bodies[1]["messages"][-1]["reasoning"] == "Easy."
    assert bodies[1]["chat_template_kwargs"] == {"enable_thinking": False, "thinking": False}


@pytest.mark.parametrize(
    ("options", "replies", "cause"),
    [
        ({"tools": [{"name": "fan"}]}, [1], "EngineCore died"),
        ({"regex": "T.*"}, [1], "EngineCore died"),
        ({"truncate_prompt_tokens": 5}, [1], "EngineCore died"),
        ({}, [[chunk(reasoning="Hmm"), CRASH]], "EngineCore died"),
        ({}, [[chunk("So"), chunk(reasoning="Hmm"), chunk("yes"), CRASH]], "EngineCore died"),
        ({}, [1, [chunk(reasoning="Anew"), *saying("Two")]], "began to reason"),
        ({}, [1, Status(400, {"error": "the final message does not appear"})], "does not appear"),
    ],
)
def test_anything_else_fails_with_its_cause_and_the_remedy(site, pair_of, options, replies, cause):
    model = pair_of("vllm")
    bodies = script(model, *replies)

    with pytest.raises(TokenloomError, match=f"{cause}.*--tokenizer") as failure:
        site.python.chat("Hi", model=model.name, **options).result()

    assert (failure.value.reason, len(bodies)) == ("stream_broken", len(replies))


def test_an_answer_that_has_filled_the_context_ends_by_length(site, pair_of):
    model = pair_of("vllm")
    overflow = Status(400, {"error": {"message": "This model's maximum context length is 9"}})

    script(model, 1, overflow)
    result = site.python.chat("Hi", model=model.name).result()
    assert (result.text, result.finish_reason) == ("Two fruits", "length")

    bodies = script(model, 1, overflow)
    result = site.python.complete(PROMPT, model=model.name, max_tokens=10).result()
    assert [body["max_tokens"] for body in bodies] == [10, 8, 7]
    assert result.text == "".join(TOKENS[:9])


def test_a_worker_checks_a_resume_that_a_caller_wrote(site, pair_of):
    model = pair_of("vllm")
    bodies, chat = script(model), pb.Chat(messages=HI)
    ours = site.python.describe(model.name).model_fingerprint
    stop = pb.Parameters(stop=["fruits"], include_stop_text=True)
    ids = itertools.count(1)

    def end_of(spec, fingerprint=ours, used=2):
        usage = pb.Usage(completion_tokens=used)
        delivered = pb.DeliveredText(model_fingerprint=fingerprint, text="Two fruits", usage=usage)
        stream.start(id_ := next(ids), spec, resume=pb.Resume(delivered=delivered))
        return stream.until(id_)[-1]

    with RawStream(model.worker.address) as stream:
        assert end_of(pb.GenerationSpec(chat=chat), "other").failed.reason == "fingerprint_mismatch"
        assert end_of(pb.GenerationSpec(chat=chat), used=2**32 - 1).failed.field == "resume"
        formatted = pb.GenerationSpec(chat=chat, output_format={"regex": "T.*"})
        assert end_of(formatted).failed.reason == "unsupported_parameter"
        assert end_of(pb.GenerationSpec(chat=chat, parameters=stop)).finished.stop == "fruits"
    assert not bodies


@pytest.mark.slow
def test_a_stream_outlives_two_workers_and_never_goes_to_a_server_that_cannot_continue(
    site, ending
):
    model = site.scripted(ending, replicas=3, owned_by="sglang")
    model.engine = scripted_engines.sglang
    workers = {worker.address: worker for worker in model.workers}
    for server in model.servers:
        server.reply = lambda body: [*model.engine(body)[:4], NEVER]
    stream = site.openai.chat.completions.create(model=model.name, messages=HI, stream=True)
    address, text = stream.response.headers["x-tokenloom-worker"], ""
    other = ending.enter_context(closing(ScriptedUpstream()))
    ending.callback((unable := site.front(model.name, other.url)).kill)
    site.await_state(unable, "ready")

    for position, piece in enumerate(stream):  # the first has only the role
        text += piece.choices[0].delta.content or ""
        address = getattr(piece, "tokenloom_move", {}).get("worker_address", address)
        if position == 8:
            script(model)
        if position in (4, 8):
            workers.pop(address).kill()

    assert (text, other.seen) == (ANSWER, [])


@pytest.mark.slow
def test_an_unstreamed_request_begins_again_at_a_replica_that_cannot_continue_it(site, ending):
    model = site.scripted(ending, owned_by="sglang")
    other = ending.enter_context(closing(ScriptedUpstream("another-file", owned_by="sglang")))
    ending.callback((unable := site.front(model.name, other.url)).kill)
    site.await_state(unable, "ready")
    model.servers.append(other)
    model.engine = scripted_engines.sglang
    bodies = script(model, 3)

    reply = site.openai.chat.completions.create(model=model.name, messages=HI)

    assert reply.choices[0].message.content == ANSWER
    assert [body["messages"] for body in bodies] == [HI, HI]


@pytest.mark.slow
@pytest.mark.parametrize("echo", ["", "1"])
def test_a_token_that_looks_like_an_echo_is_kept(site, pair_of, echo):
    def reply(body):
        if len(body["messages"]) == 1:
            return [chunk("1"), CRASH]
        first = chunk(f"{echo}12")
        if body.get("logprobs"):
            first["choices"][0]["logprobs"] = {"content": [{"token": "12", "logprob": 0}]}
        return [first, *saying("!")]

    model = pair_of("llamacpp")
    for server in model.servers:
        server.reply = reply

    result = site.python.chat("Hi", model=model.name).result()

    assert (result.text, result.logprobs) == ("112!", [])


@pytest.mark.slow
def test_llama_cpp_without_prefill_is_not_asked_to_continue_a_message(site, ending):
    closed = {"/apply-template": {"prompt": "The answer begins<|im_end|><|im_start|>assistant"}}
    model = site.scripted(ending, owned_by="llamacpp", pages=closed)
    model.server.reply = [chunk("Half"), CRASH, DONE]

    with pytest.raises(openai.APIError, match="cannot be resumed"):
        list(site.openai.chat.completions.create(model=model.name, messages=HI, stream=True))
    with pytest.raises(TokenloomError, match="continue_final_message is not supported"):
        begun = [*HI, {"role": "assistant", "content": "So"}]
        site.python.chat(begun, model=model.name, continue_final_message=True)
    assert len(model.server.seen) == 1


@pytest.mark.parametrize(
    ("echo", "withheld", "pieces", "new"),
    [
        ("", "\n\n", ["\n", "\n\n", "a"], "\na"),
        ("", "\n   ", ["\n", "    x"], " x"),
        ("", "\n", [" and", " so"], "and so"),
        ("", " ", ["\n", " a"], "\n a"),
        ("ha", "", ["ha", "ha"], "ha"),
        ("Well, I", "", ["'m", "Well, I"], "'mWell, I"),
        ("\nA list:\n", "", ["A list:\n1", "."], "1."),
        ("A list:\n", "", ["A list:", "\n", "1"], "1"),
    ],
)
def test_the_seam_drops_only_what_is_repeated(echo, withheld, pieces, new):
    seam = Seam(pb.ChatMessage(content=echo, reasoning="Hmm.\n"), withheld)

    assert "".join(map(seam.new_text, pieces)) == new
    assert [seam.new_reasoning("Hmm.") for _ in range(2)] == ["", "Hmm."]

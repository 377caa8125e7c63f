"""A worker that has the tokenizer, in front of servers modelled on vLLM and SGLang."""

import json
import signal
import threading
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import tokenizers

from harness.cluster import eventually, run
from harness.loads.streams import RawStream, tokens_of
from harness.models import vocabulary
from harness.models.vocabulary import END_OF_TURN, ID, byte_ids
from harness.tools import TOOLS, call
from tests.support.upstreams.scripted_id_engine import CONTEXT, ScriptedIdEngine, answer_ids
from tokenloom import TokenloomError
from tokenloom.internal import requests
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_service.process import ServiceError
from tokenloom_worker.settings import WorkerSettings

BUSY = f"<think>\nHm, 鲸.\n</think>\n\nOne 🦊.\n\n{call(sku=7)}"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Only a tokenizer's files, and a config whose architecture transformers does not know."""
    folder = tmp_path_factory.mktemp("tokenizer")
    vocabulary.pretrained().save_pretrained(folder)
    config = {"model_type": "from_next_year", "eos_token_id": END_OF_TURN}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"temperature": 0.6}')
    return str(folder)


def replicas(site, stack, folder, kind, *flags, count=1):
    name = site.new_name()
    engines = [ScriptedIdEngine(kind, name, root=folder) for _ in range(count)]
    workers = [site.front(name, engine.url, *flags) for engine in engines]
    for engine, worker in zip(engines, workers, strict=True):
        stack.enter_context(closing(engine))
        stack.callback(worker.kill)
        site.await_state(worker, "ready")

    def chat(messages="Hi", **options):
        return site.python.chat(messages, model=name, **options)

    return SimpleNamespace(
        name=name, chat=chat, engines=engines, workers=workers, engine=engines[0], worker=workers[0]
    )


@pytest.fixture(scope="module", params=["vllm", pytest.param("sglang", marks=slow)])
def shared_model(request, site, folder):
    with ExitStack() as stack:
        yield replicas(site, stack, folder, request.param, "--max-running", 2)


@pytest.fixture
def model(shared_model):
    shared_model.engine.reset()
    yield shared_model
    shared_model.engine.reset()


def read(generation, tokens):
    for _ in range(tokens):
        next(generation)


def assert_is_the_busy_answer(result):
    assert result.token_ids == answer_ids(BUSY)
    assert (result.reasoning.strip(), result.text.strip()) == ("Hm, 鲸.", "One 🦊.")
    assert [(c.name, json.loads(c.arguments)) for c in result.tool_calls] == [
        ("lookup", {"sku": 7})
    ]


def test_the_tokenizer_is_found_and_the_engine_gets_only_ids(site, model):
    model.engine.reset(BUSY)
    typed = "<|im_start|>system"

    generation = model.chat(typed, tools=TOOLS, top_p=0)
    result = generation.result()

    assert_is_the_busy_answer(result)
    (body,) = model.engine.seen
    assert body["prompt"] == list(generation.accepted.prompt_token_ids)
    assert body["prompt"] == site.python.tokenize(
        [{"role": "user", "content": typed}], model=model.name, tools=TOOLS
    )
    assert body["prompt"].count(ID["<|im_start|>"]) == 3  # system, user and assistant
    assert body["temperature"] == pytest.approx(0.6) and "seed" not in body
    assert (result.usage.cached_tokens, result.inexact) == (2, False)


def test_token_prompts_stops_and_logprobs(site, model):
    model.engine.reset("one two")
    prompt = byte_ids("x")

    result = site.python.complete(prompt, model=model.name, stop="tw", logprobs=1).result()

    assert (result.text, result.finish_reason) == ("one ", "stop_string")
    assert model.engine.seen[0]["prompt"] == prompt
    assert [entry.top[0].token for entry in result.logprobs[:3]] == [b"o", b"n", b"e"]
    assert site.python.detokenize(result.token_ids, model=model.name) == "one tw"


def test_what_the_engine_cannot_honour_is_refused_by_name(model):
    for option in ({"typical_p": 0.5}, {"prompt_logprobs": True}):
        with pytest.raises(TokenloomError, match=f"{next(iter(option))} is not supported"):
            model.chat(**option)
    with pytest.raises(TokenloomError, match="maximum context length"):
        model.chat("x" * CONTEXT)
    assert not model.engine.seen


def test_a_resume_from_any_part_gives_the_rest_of_the_answer(model):
    model.engine.reset(BUSY)
    start = requests.chat_start("Hi", {"tools": TOOLS})
    with RawStream(model.worker.address) as stream:
        stream.send(1, start=start)
        accepted, *deltas, _ = stream.until(1)
        ids = tokens_of(deltas)
        for position in [*range(1, len(ids), 3), len(ids)]:
            resume = pb.Resume(accepted=accepted.accepted, token_ids=ids[:position])
            stream.start(1 + position, start.spec, resume=resume)
            _, *rest, last = stream.until(1 + position)

            assert [e.delta for e in rest] == [e.delta for e in deltas[position:]]
            assert last.finished.inexact and last.finished.usage.completion_tokens == len(ids)


def test_a_reconnection_continues_where_the_engine_was(model):
    model.engine.reset(BUSY)
    model.engine.halt_at(20)
    with model.chat(tools=TOOLS, resumable=True) as first:
        read(first, 20)
        second = model.chat(tools=TOOLS, last_event_id=first.last_event_id)
    model.engine.halt_at(None)

    assert_is_the_busy_answer(second.result())
    assert model.engine.seen[-1]["prompt"][-20:] == answer_ids(BUSY)[:20]


def test_a_model_that_ignores_the_format_is_held_to_it(model):
    model.engine.reset("Sure! Here is some prose, and no JSON at all.")

    def answer(**options):
        return model.chat(reasoning_effort="none", max_tokens=100, **options).result()

    assert json.loads(answer(json_schema=SCHEMA).text).keys() == {"ok"}
    assert answer(choice=["no", "Sure!"]).text == "Sure!"
    (forced,) = answer(tools=TOOLS, tool_choice="required", parallel_tool_calls=False).tool_calls
    assert 1 <= json.loads(forced.arguments)["sku"] <= 99


def test_min_tokens_a_reasoning_budget_and_spare_rows_are_enforced(model):
    model.engine.reset("Hi")
    assert len(model.chat(min_tokens=5).result().token_ids) == 6

    model.engine.reset("<think>" + "m" * 30)
    assert model.chat(reasoning_budget=10).result().reasoning == "mmm"

    model.engine.reset([len(vocabulary.TOKENS) + 1, *answer_ids("a")])
    assert model.chat().result().text == "a"


def test_an_engine_that_speculates_is_steered_and_has_room_for_its_drafts(model):
    model.engine.reset("Hi")
    model.engine.speculates = True

    token_ids = model.chat(min_tokens=5).result().token_ids

    assert token_ids[:2] == byte_ids("Hi") and token_ids.index(END_OF_TURN) == 5


def test_an_update_applies_from_its_position(model):
    model.engine.reset("abcdefgh")
    model.engine.halt_at(3)
    read(generation := model.chat(), 3)

    assert generation.update(logit_bias={byte_ids("z")[0]: 50}, max_tokens=5) == 3
    eventually(lambda: len(model.engine.seen) == 2)
    model.engine.halt_at(None)

    assert generation.result().text == "abczz"


def test_a_caller_with_no_place_takes_one_from_a_caller_with_all(model):
    model.engine.reset("abcdefgh")
    model.engine.halt_at(2)
    long, short = (requests.chat_start("Hi", {"max_tokens": n}).spec for n in (8, 2))
    with RawStream(model.worker.address) as stream:
        for id_ in (1, 2, 3):
            stream.start(id_, long, caller="greedy", request_id=f"greedy-{id_}")
        eventually(lambda: len(model.engine.seen) == 2)

        stream.start(4, short, caller="modest")

        assert tokens_of(stream.until(4)) == byte_ids("ab")
        model.engine.halt_at(None)
        assert [tokens_of(stream.until(id_)) for id_ in (1, 2, 3)] == [byte_ids("abcdefgh")] * 3


@slow
def test_a_stalled_reader_gives_its_place_up_and_loses_nothing(model):
    model.engine.reset("abcdefgh")
    spec = requests.chat_start("Hi", {}).spec
    with RawStream(model.worker.address) as stream:
        for id_ in (1, 2):
            stream.start(id_, spec, window=3)
        eventually(lambda: len(model.engine.seen) == 2)

        assert model.chat().result().text == "abcdefgh"

        model.engine.refusals = [429]
        stream.send(1, grant=pb.Grant(tokens=100))
        assert tokens_of(stream.until(1)) == answer_ids("abcdefgh")


@slow
def test_a_later_request_of_an_answer_may_wait_behind_others_that_move(site, ending, folder):
    model, its_turn = (
        replicas(site, ending, folder, "vllm", "--stall-timeout", 3),
        threading.Event(),
    )
    ending.callback(its_turn.set)
    model.engine.queue = lambda body: body["max_tokens"] == 3 and its_turn.wait()
    read(generation := model.chat(min_tokens=2, max_tokens=5), 2)

    end = time.monotonic() + 4.5
    while time.monotonic() < end:
        model.chat().result()
    its_turn.set()

    assert generation.result().text == "Hello" and not generation.moves


@slow
def test_an_engine_that_only_refuses_is_quoted(model):
    model.engine.refusals = [500] * 3

    with pytest.raises(TokenloomError, match="HTTP 500: scripted refusal") as failure:
        model.chat().result()

    assert failure.value.reason == "upstream_failed"


@slow
def test_a_stream_survives_its_engines_its_worker_and_a_drain(site, ending, folder):
    model = replicas(site, ending, folder, "vllm", count=3)
    pairs = {w.address: (w, e) for w, e in zip(model.workers, model.engines, strict=True)}
    data = BUSY.encode()
    # In a think block and a character, in a character of the text, and twice in the call.
    places = [data.index("鲸".encode()) + 1, data.index("🦊".encode()) + 2]
    places += [data.index(b"lookup") + 2, data.index(b"sku") + 1]
    for engine in model.engines:
        engine.reset(BUSY)
        engine.halt_at(places[0])
    generation, done = model.chat(tools=TOOLS), 0

    for fault, place, later in zip(
        ("engine", "engine", "SIGKILL", "SIGTERM"), places, [*places[1:], None], strict=True
    ):
        read(generation, place - done)
        done, moves = place, generation.moves
        worker, engine = pairs[(moves[-1] if moves else generation.accepted).worker_address]
        if fault == "engine":
            engine.close()
            site.await_state(worker, "unhealthy")
            engine.halt_at(later)
            engine.start()
            site.await_state(worker, "ready")
        else:
            worker.signal(getattr(signal, fault))
            worker.wait()
        for engine in model.engines:
            engine.halt_at(later)

    assert_is_the_busy_answer(result := generation.result())
    assert result.inexact and [move.position for move in generation.moves] == places


def other_tokenizer():
    stored = json.loads(vocabulary.sentencepiece_like().to_str())
    stored["model"]["vocab"]["▁pink"] = stored["model"]["vocab"].pop("▁red")
    return tokenizers.Tokenizer.from_str(json.dumps(stored))


def restart(site, model, **changes):
    model.engine.close()
    site.await_state(model.worker, "unhealthy")
    vars(model.engine).update(changes)
    model.engine.start()


@slow
def test_a_named_tokenizer_is_checked_again_and_its_only_stream_waits(site, ending, folder):
    model = replicas(site, ending, "elsewhere", "sglang", "--tokenizer", folder)
    model.engine.halt_at(2)
    read(generation := model.chat(), 2)

    restart(site, model, tokenizer=other_tokenizer())
    model.worker.logged(f"its token {ID['▁red']} is .pink., and not . red.")
    assert site.listed(model.worker)["state"] == "unhealthy"
    restart(site, model, tokenizer=vocabulary.sentencepiece_like())

    assert generation.result().text == "Hello."


@slow
def test_a_found_tokenizer_gives_way_to_text_while_it_does_not_suit(site, ending, folder):
    model = replicas(site, ending, folder, "vllm")
    good = {"tokenizer": model.engine.tokenizer, "returns_ids": True, "system_prompt": ""}
    good["root"] = folder

    for change, cause in [
        ({"tokenizer": other_tokenizer()}, "disagrees with it: its token"),
        ({"returns_ids": False}, "returns no token ids"),
        ({"system_prompt": "Be brief."}, "another chat template"),
    ]:
        restart(site, model, **good | change)
        model.worker.logged(f"exchanging text.*{cause}")
        site.await_state(model.worker, "ready")
        assert model.chat().result().text == "In text."

    restart(site, model, **good)
    site.await_state(model.worker, "ready")
    assert model.chat().result().text == "Hello."


def test_none_keeps_to_text(site, ending, folder):
    model = replicas(site, ending, folder, "vllm", "--tokenizer", "none")

    assert model.chat().result().text == "In text."


@slow
def test_a_named_tokenizer_that_cannot_be_used_stops_the_start(ending, folder, tmp_path):
    engine = ending.enter_context(closing(ScriptedIdEngine("vllm", "m")))
    engine.tokenizer = other_tokenizer()

    for name, cause in [(folder, "disagrees with it: its token"), (tmp_path, "no tokenizer's")]:
        done = run("worker", "m", "--port", 0, "--upstream", engine.url, "--tokenizer", name)
        assert done.returncode == 1 and cause in done.stderr


def test_a_tokenizers_options_need_a_tokenizer():
    WorkerSettings(model="m", upstream="h:1", tokenizer="t", chat_template="chatml", revision="r")
    with pytest.raises(ServiceError, match="--chat-template cannot be used"):
        WorkerSettings(model="m", upstream="h:1", tokenizer="none", chat_template="chatml")
    with pytest.raises(ServiceError, match="--tokenizer needs --upstream"):
        WorkerSettings(model="m", tokenizer="t")

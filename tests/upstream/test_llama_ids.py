"""A real llama-server, spoken to in token ids."""

import json
from types import SimpleNamespace

import httpx2
import jsonschema
import pytest

from harness.cluster import DIRECT, SMOLLM, free_port
from harness.loads.streams import RawStream, text_of, tokens_of
from tests.support.programs import require
from tests.support.upstreams.gguf_model import smollm_gguf
from tokenloom.internal import requests
from tokenloom.v1 import generate_pb2 as pb

pytestmark = pytest.mark.slow

GREEDY = {"model": "smol-ids", "temperature": 0}
PAIR = "鲸🦊"  # three tokens each
COUNTING = "1, 2, 3, 4,"


@pytest.fixture(scope="module")
def llama(site):
    port = free_port()
    command = [require("llama-server"), "--model", smollm_gguf(), "--port", port]
    command += ["--ctx-size", 1024, "--parallel", 2, "--threads", 1, "--cache-ram", 0]
    url = f"http://127.0.0.1:{port}"
    llama = SimpleNamespace(url=url, command=command, server=site.start(command))
    llama.worker = site.front(GREEDY["model"], url, "--tokenizer", SMOLLM)
    site.await_state(llama.worker, "ready")
    yield llama
    llama.worker.kill()
    llama.server.kill()


def test_a_chat_has_the_direct_answer(site, llama):
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], **GREEDY}
    body["max_tokens"] = 7  # after that, a cached prefix is enough to tip its choice
    direct = httpx2.post(f"{llama.url}/v1/chat/completions", json=body, **DIRECT).json()

    result = site.python.chat(**body, logprobs=2).result()

    assert result.text == direct["choices"][0]["message"]["content"]
    assert result.usage.prompt_tokens == direct["usage"]["prompt_tokens"]
    assert [entry.top[0].token_id for entry in result.logprobs] == result.token_ids


def test_every_token_of_a_character_arrives_and_can_be_resumed_from(site, llama):
    expected = site.python.tokenize(PAIR * 2, model=GREEDY["model"])[:8]  # it ends inside one
    start = requests.completion_start(PAIR * 5, {**GREEDY, "max_tokens": len(expected)})
    with RawStream(llama.worker.address) as stream:
        stream.send(1, start=start)
        accepted, *deltas, _ = stream.until(1)
        assert (tokens_of(deltas), text_of(deltas)) == (expected, f"{PAIR}\ufffd")

        for position in (1, 2, 4):
            resume = pb.Resume(accepted=accepted.accepted, token_ids=expected[:position])
            stream.start(1 + position, start.spec, resume=resume)
            events = [*deltas[:position], *stream.until(1 + position)]
            assert (tokens_of(events), text_of(events)) == (expected, f"{PAIR}\ufffd")


def test_a_characters_one_logprob_spells_all_of_it(site, llama):
    result = site.python.complete(PAIR * 5, **GREEDY, max_tokens=6, logprobs=1).result()

    spelt = [(entry.token.decode(), entry.top[0].token.decode()) for entry in result.logprobs]
    assert spelt == [(character, character) for character in PAIR]


def test_bytes_that_are_no_text_do_not_fail_an_answer(site, llama):
    stray = site.python.tokenize(PAIR, model=GREEDY["model"])[2]

    answer = site.python.complete("Hi", **GREEDY, logit_bias={stray: 100}, max_tokens=3)

    assert answer.result().token_ids == [stray] * 3


def test_streams_survive_a_kill_of_their_only_engine(site, llama):
    words = {"type": "array", "items": {"enum": ["red", "鲸"]}, "minItems": 6, "maxItems": 6}
    formatted = site.python.chat("Name colours.", **GREEDY, json_schema=words)
    counting = site.python.complete(COUNTING, **GREEDY, max_tokens=30)
    next(formatted), next(counting)

    llama.server.kill()
    llama.server = site.start(llama.command)

    counted = counting.result()
    assert counted.inexact and len(counted.token_ids) == 30
    assert (COUNTING + counted.text).startswith(", ".join(map(str, range(1, 13))))
    jsonschema.validate(json.loads(formatted.result().text), words)

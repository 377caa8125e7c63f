"""Which engines are sent images, in what form, and what becomes of a stream that breaks."""

import asyncio
import json
from contextlib import aclosing, closing

import pytest

from harness.models import vocabulary
from tests.support.pictures import RED, encoded, image_part, text_part, user
from tests.support.upstreams import scripted_engines
from tests.support.upstreams.scripted_id_engine import ScriptedIdEngine
from tests.support.upstreams.scripted_upstream import ScriptedUpstream, Status
from tokenloom import TokenloomError
from tokenloom.internal.requests import chat_start
from tokenloom.v1.model_pb2 import CAPABILITY_IMAGES, CAPABILITY_RESUME
from tokenloom_worker.runtimes.upstream import discovery
from tokenloom_worker.runtimes.upstream.address import Address
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.translation import ollama
from tokenloom_worker.runtimes.upstream.translation.requests import build_request
from tokenloom_worker.settings import WorkerSettings


def discovered(**script):
    async def discover():
        async with aclosing(Connection(Address(server.url, None))) as connection:
            listed = await discovery.find_model(connection, "theirs", False)
            return await discovery.describe(connection, listed, WorkerSettings(model="theirs"))

    reply = script.pop("reply", None)
    with closing(ScriptedUpstream(**script)) as server:
        server.reply = reply
        return asyncio.run(discover())


def ollama_with(*abilities):
    return {"pages": {"/": "Ollama is running", "/api/show": {"capabilities": abilities}}}


def llama(vision):
    return {"owned_by": "llamacpp", "pages": {"/props": {"modalities": {"vision": vision}}}}


def sglang(sees):
    told = {"is_generation": True, "has_image_understanding": sees}
    return {"owned_by": "sglang", "pages": {"/model_info": told}}


def vllm(reply):
    return {"owned_by": "vllm", "routes": ["/tokenize"], "reply": reply}


@pytest.mark.parametrize(
    ("seeing", "blind"),
    [
        (ollama_with("completion", "vision"), ollama_with("completion")),
        (llama(True), llama(False)),
        (sglang(True), sglang(False)),
        (vllm(Status(200, {})), vllm(Status(400, {"message": "m is not a multimodal model"}))),
    ],
    ids=["ollama", "llama.cpp", "sglang", "vllm"],
)
def test_an_engine_tells_whether_it_sees(seeing, blind):
    assert CAPABILITY_IMAGES in discovered(**seeing).info.capabilities
    assert CAPABILITY_IMAGES not in discovered(**blind).info.capabilities


def test_ollama_takes_images_beside_the_text_and_in_a_tools_turn():
    turns = [{"role": role, "content": ["a", RED, "b"]} for role in ("user", "tool")]

    request = build_request(
        chat_start(turns, {}), discovered(**ollama_with("completion", "vision"))
    )

    assert ollama.own_request(request.body)[1]["messages"] == [
        {"role": role, "content": "a\nb", "images": [encoded(RED)]} for role in ("user", "tool")
    ]


@pytest.mark.slow
def test_beside_token_ids_a_chat_with_images_goes_as_text_and_is_resumed(site, ending, tmp_path):
    vocabulary.pretrained().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": vocabulary.END_OF_TURN}))
    name, bodies = site.new_name(), []

    def chat(body):
        bodies.append(body)
        steps = scripted_engines.vllm(body)[:-1]  # the server adds [DONE]
        return steps if bodies[1:] else [*steps[:3], {"error": {"message": "EngineCore died"}}]

    engines = [ending.enter_context(closing(ScriptedIdEngine("vllm", name))) for _ in range(2)]
    workers = [site.front(name, engine.url, "--tokenizer", tmp_path) for engine in engines]
    for engine, worker in zip(engines, workers, strict=True):
        engine.chat = chat
        ending.callback(worker.kill)
        site.await_state(worker, "ready")

    generation = site.python.chat(user(RED, "What?"), model=name, priority=5)
    result = generation.result()

    assert CAPABILITY_RESUME in site.python.describe(name).capabilities
    assert (result.text, result.inexact) == (scripted_engines.ANSWER, True)
    assert [body["messages"][:1] for body in bodies] == [
        user(image_part(RED), text_part("What?"))
    ] * 2
    assert generation.accepted.ignored == ["priority"]
    with pytest.raises(TokenloomError, match="only that server can count"):
        site.python.tokenize(user(RED), model=name)

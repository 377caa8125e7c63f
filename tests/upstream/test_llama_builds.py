"""Replies of other builds of llama.cpp than the one that the tests run."""

import asyncio
import json
from contextlib import aclosing

import pytest
from aiohttp import test_utils, web

from harness.models import vocabulary
from harness.models.vocabulary import byte_ids
from tokenloom.internal.parameters import neutral_parameters
from tokenloom.v1.model_pb2 import Model
from tokenloom_worker.runtimes.upstream import engines
from tokenloom_worker.runtimes.upstream.address import Address
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.ids.dialect import DrawRequest
from tokenloom_worker.runtimes.upstream.ids.llama_cpp import LlamaCpp
from tokenloom_worker.runtimes.upstream.translation.replies import ListedModel
from tokenloom_worker.text.tokenizer import Tokenizer

STRAY = byte_ids("é")[1]


def drawn_from(events):
    """A request that is not streamed is told that a stray byte is the likeliest token."""

    async def complete(request):
        if (await request.json()).get("stream"):
            text = "".join(f"data: {json.dumps(event)}\n\n" for event in [*events, {"stop": True}])
            return web.Response(text=text, content_type="text/event-stream")
        scores = [{"id": 0, "top_logprobs": [{"id": STRAY, "logprob": 0}]}]
        return web.json_response({"completion_probabilities": scores})

    async def draw():
        (app := web.Application()).router.add_post("/completion", complete)
        async with (
            test_utils.TestServer(app) as server,
            aclosing(Connection(Address(f"127.0.0.1:{server.port}", None))) as connection,
        ):
            listed, engine = ListedModel(id="m"), engines.LLAMA_CPP
            upstream = Upstream(listed=listed, engine=engine, info=Model(), slots=1)
            dialect = LlamaCpp(connection, upstream, Tokenizer(vocabulary.pretrained()))
            ask = DrawRequest(
                context=byte_ids("x"), max_tokens=20, parameters=neutral_parameters(), seed=0
            )
            return [drawn.token_id async for step in dialect.draw(ask) for drawn in step.tokens]

    return asyncio.run(draw())


@pytest.mark.parametrize("counts", [(1, 3, 4, 7), (2, 3, 7, 7), (1, 7, 7, 7)])
def test_no_token_is_lost_where_a_draft_is_counted_at_its_first_token(counts):
    events = [
        {"content": text, "tokens": byte_ids(text)[-1:], "tokens_predicted": count}
        for text, count in zip("aéb鲸", counts, strict=True)
    ]

    assert drawn_from(events) == byte_ids("aéb鲸")


def test_the_newer_complaint_about_bytes_that_are_no_text_does_not_fail_an_answer():
    message = "The model produced output that does not match the expected Content-only format"

    assert drawn_from([{"error": {"code": 500, "message": message}}]) == [STRAY]

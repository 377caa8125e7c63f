"""OpenAI's routes, and the two for the tokenizer."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from tokenloom import AsyncClient, TokenloomError
from tokenloom._requests import embed_request
from tokenloom._rpc.failures import invalid
from tokenloom.v1.model_pb2 import CAPABILITY_CHAT
from tokenloom_gateway import bodies
from tokenloom_gateway.choices import Begin
from tokenloom_gateway.generating import renaming, respond, start, tried_again_if_broken
from tokenloom_gateway.model_paths import model_for
from tokenloom_gateway.openai import shapes
from tokenloom_gateway.openai.completions import ChatReply, CompletionReply
from tokenloom_gateway.openai.replies import embeddings_response, model_entry
from tokenloom_gateway.openai.requests import (
    MAX_CHOICES,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    EmbeddingBody,
    TokenizeBody,
)
from tokenloom_gateway.openai.responses import ResponsesReply
from tokenloom_gateway.openai.responses_requests import ResponsesBody
from tokenloom_gateway.openai.tgi_client import TgiClientReply, is_from_tgi_client
from tokenloom_gateway.openapi import documented

_gives = partial(documented, error=shapes.Error)


def openai_routes(client: AsyncClient, ping_seconds: float) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])
    _add_generating_routes(router, client, ping_seconds)
    _add_model_routes(router, client)
    return router


def _add_generating_routes(router: APIRouter, client: AsyncClient, ping_seconds: float) -> None:
    gives_a_chat = _gives(shapes.ChatCompletion, body=ChatBody, streams=True)

    @router.post("/v1/chat/completions", **gives_a_chat)
    @router.post("/api/v1/chat/completions", **gives_a_chat)  # FastChat's
    @tried_again_if_broken
    async def chat(request: Request) -> Response:
        body = await bodies.read(request, ChatBody)
        begin: Begin = client.complete if isinstance(body.messages, str) else client.chat
        choices = await start(request, body, begin, [body.turns()], body.n)
        old = body.stream and is_from_tgi_client(await request.body())
        reply = (TgiClientReply if old else ChatReply)(choices, body)
        return await respond(reply, body, ping_seconds)

    @router.post("/v1/completions", **_gives(shapes.Completion, body=CompletionBody, streams=True))
    @tried_again_if_broken
    async def complete(request: Request) -> Response:
        body = await bodies.read(request, CompletionBody)
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise invalid("prompt", f"count times n may be at most {MAX_CHOICES}")
        with renaming({"token_ids": "prompt"}):
            echoes = [await text_of(p, body.model) if body.echo else "" for p in body.prompt]
        choices = await start(request, body, client.complete, body.prompt, body.n)
        return await respond(CompletionReply(choices, body, echoes), body, ping_seconds)

    @router.post("/v1/responses", **_gives(shapes.Response, body=ResponsesBody, streams=True))
    @tried_again_if_broken
    async def create_response(request: Request) -> Response:
        body = await bodies.read(request, ResponsesBody)
        choices = await start(request, body, client.chat, [body.turns()])
        return await respond(ResponsesReply(choices, body), body, ping_seconds)

    async def text_of(prompt: str | Sequence[int], model: str | None) -> str:
        return prompt if isinstance(prompt, str) else await client.detokenize(prompt, model=model)


def _add_model_routes(router: APIRouter, client: AsyncClient) -> None:
    @router.get("/v1/models", **_gives(shapes.ModelList))
    async def list_models(request: Request) -> Response:
        # chat-ui uses the first one by default.
        models = sorted(
            await client.models(),
            key=lambda m: (
                model_for(request) not in m.names,
                CAPABILITY_CHAT not in m.capabilities,
            ),
        )
        entries = {}
        for name in (name for model in models for name in model.names):
            with suppress(TokenloomError):  # an alias that two models share names neither
                entries[name] = model_entry(name, await client.describe(name))
        return JSONResponse({"object": "list", "data": list(entries.values())})

    @router.get("/v1/models/{name:path}", **_gives(shapes.ModelEntry))
    async def get_model(name: str) -> Response:
        model = await client.describe(name)
        return JSONResponse(model_entry(name or model.names[0], model))

    @router.post("/v1/embeddings", **_gives(shapes.EmbeddingList, body=EmbeddingBody))
    async def embed(request: Request) -> Response:
        body = await bodies.read(request, EmbeddingBody)
        with renaming({"inputs": "input", "inputs[]": "input[]"}):
            wanted = embed_request(body.input, body.model, body.dimensions, body.truncate)
            # Not `client.embed`, which drops the usage and copies every value into a list.
            response = await client._mesh.awaiting(client._mesh.embed, wanted, body.timeout)
        write = partial(embeddings_response, response, body.model, body.encoding_format == "base64")
        small = response.ByteSize() <= bodies.INLINE_BYTES
        return write() if small else await asyncio.to_thread(write)

    @router.post("/v1/tokenize", **_gives(shapes.Tokens, body=TokenizeBody))
    async def tokenize(request: Request) -> Response:
        body = await bodies.read(request, TokenizeBody)
        if (body.prompt is None) == (not body.messages):
            raise invalid("prompt", "or messages is required, and not both")
        with renaming(body.field_names()):
            text = body.turns() if body.prompt is None else body.prompt
            tokens = await client.tokenize(text, **body.options())
        limit = (await client.describe(body.model)).context_length
        return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": limit})

    @router.post("/v1/detokenize", **_gives(shapes.Prompt, body=DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        body = await bodies.read(request, DetokenizeBody)
        with renaming({"token_ids": "tokens"}):
            return JSONResponse({"prompt": await client.detokenize(body.tokens, model=body.model)})

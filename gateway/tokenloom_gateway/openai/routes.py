"""/v1/models, /v1/chat/completions, /v1/completions and /v1/embeddings."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel
from starlette.responses import JSONResponse, Response

from tokenloom import AsyncClient, TokenloomError
from tokenloom._requests import embed_request
from tokenloom._rpc.failures import invalid
from tokenloom_gateway import bodies
from tokenloom_gateway.choices import Begin, Choices
from tokenloom_gateway.openai.replies import Reply, embeddings_response, model_entry
from tokenloom_gateway.openai.requests import (
    MAX_CHOICES,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    GenerationBody,
)
from tokenloom_gateway.openai.unsupported import refuse_unsupported
from tokenloom_gateway.sse import EventStream

Body = TypeVar("Body", bound=BaseModel)

# Reading a larger body on the event loop would show as a gap in other streams.
_INLINE_BODY_BYTES = 64 * 1024
# Each choice is a generation with its own copy of the input.
_FAN_OUT_BYTES = 32 * 2**20


def openai_routes(client: AsyncClient, ping_seconds: float) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/models")
    async def list_models() -> Response:
        models = await client.models()
        entries = {}
        for name in (name for model in models for name in model.names):
            with suppress(TokenloomError):  # an alias that two models share names neither
                entries[name] = model_entry(name, await client.describe(name))
        return JSONResponse({"object": "list", "data": list(entries.values())})

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> Response:
        model = await client.describe(name)
        return JSONResponse(model_entry(name or model.names[0], model))

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await _read(request, ChatBody)
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        return await answer(request, body, client.chat, [messages])

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body = await _read(request, CompletionBody)
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise invalid("prompt", f"count times n may be at most {MAX_CHOICES}")
        return await answer(request, body, client.complete, body.prompt)

    @router.post("/embeddings")
    async def embed(request: Request) -> Response:
        body = await _read(request, EmbeddingBody)
        wanted = embed_request(body.input, body.model, body.dimensions, body.truncate)
        response = await client._mesh.awaiting(client._mesh.embed, wanted)
        packed = body.encoding_format == "base64"
        write = partial(embeddings_response, response, body.model, packed)
        small = response.ByteSize() <= _INLINE_BODY_BYTES
        return write() if small else await asyncio.to_thread(write)

    async def answer(
        request: Request, body: GenerationBody, begin: Begin, inputs: Sequence[Any]
    ) -> Response:
        if len(await request.body()) * body.n > _FAN_OUT_BYTES:
            raise invalid("n", f"times the body's size may be at most {_FAN_OUT_BYTES} bytes")
        begin = partial(begin, **body.options(), request_id=request.state.request_id)
        try:
            choices = await Choices.start(begin, inputs, body.n)
        except TokenloomError as error:
            if error.field == "max_tokens" and body.max_completion_tokens is not None:
                problem = error.message.removeprefix("max_tokens ")
                raise invalid("max_completion_tokens", problem) from error
            raise
        reply = Reply(choices, chat=isinstance(body, ChatBody), model=body.model, n=body.n)
        if not body.stream:
            return JSONResponse(await reply.whole(), headers=choices.headers)
        events = reply.events(bool(body.stream_options.include_usage))
        return EventStream(events, choices.headers, ping_seconds, on_close=choices.cancel)

    return router


async def _read(request: Request, model: type[Body]) -> Body:
    def parse() -> Body:
        fields = bodies.read_object(raw)
        refuse_unsupported(fields, model.model_fields)
        return bodies.validate(model, fields)

    raw = await request.body()
    return parse() if len(raw) <= _INLINE_BODY_BYTES else await asyncio.to_thread(parse)

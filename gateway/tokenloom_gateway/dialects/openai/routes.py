"""OpenAI's routes, and the two for the tokenizer."""

import re
from collections import Counter
from contextlib import suppress
from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute

from tokenloom import TokenloomError
from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1.model_pb2 import CAPABILITY_CHAT
from tokenloom_gateway.dialects.common.dialect import Dialect, RouteContext
from tokenloom_gateway.dialects.common.documented import documented
from tokenloom_gateway.dialects.common.generating import (
    completion_starts,
    respond,
    retried_if_broken,
    start,
    start_chat,
)
from tokenloom_gateway.dialects.common.models import describe, served_models
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.field_names import naming_fields
from tokenloom_gateway.dialects.openai import shapes, tokenizing
from tokenloom_gateway.dialects.openai.chats import ChatBody
from tokenloom_gateway.dialects.openai.completions import ChatReply, CompletionReply
from tokenloom_gateway.dialects.openai.embedding import embeddings
from tokenloom_gateway.dialects.openai.embedding.embeddings import EmbeddingBody
from tokenloom_gateway.dialects.openai.replies import PROVIDER, error_body, model_entry
from tokenloom_gateway.dialects.openai.requests import MAX_CHOICES, CompletionBody
from tokenloom_gateway.dialects.openai.tokenizing import DetokenizeBody, TokenizeBody
from tokenloom_gateway.limits.json_output import json_response
from tokenloom_gateway.request_state import state_of

_TAG = "OpenAI"
_gives = partial(documented, error=shapes.Error)


def _routes(context: RouteContext) -> APIRouter:
    router = APIRouter(tags=[_TAG])
    _add_generating_routes(router, context)
    _add_model_routes(router, context.mesh)
    return router


def chat_route(path: str, context: RouteContext) -> list[BaseRoute]:
    router = APIRouter(tags=[_TAG])

    @router.post(path, **_gives(shapes.ChatCompletion, body=ChatBody, streams=True))
    @retried_if_broken
    async def chat(request: Request) -> Response:
        body = await bodies.read(request, ChatBody)
        choices = await start_chat(request, context.mesh, body, body.turns, body.n)
        return await _respond(request, context, ChatReply(choices, body, state_of(request)))

    return router.routes


def _add_generating_routes(router: APIRouter, context: RouteContext) -> None:
    mesh = context.mesh
    router.routes += chat_route("/v1/chat/completions", context)

    @router.post("/v1/completions", **_gives(shapes.Completion, body=CompletionBody, streams=True))
    @retried_if_broken
    async def complete(request: Request) -> Response:
        body = await bodies.read(request, CompletionBody)
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise invalid("prompt", f"count times n may be at most {MAX_CHOICES}")
        echoes, truncates = [""] * len(body.prompt), body.truncate_prompt_tokens is not None
        if body.echo and not truncates:
            echoes = await tokenizing.whole_echoes(request, mesh, body)
        starts_with = partial(completion_starts, body.prompt, body.n)
        choices = await start(request, mesh, body, starts_with, body.n)
        if body.echo and truncates:
            echoes = await tokenizing.truncated_echoes(request, mesh, body, choices)
        reply = CompletionReply(choices, body, state_of(request), echoes)
        return await _respond(request, context, reply)


async def _respond(
    request: Request, context: RouteContext, reply: ChatReply | CompletionReply
) -> Response:
    state_of(request).ignored.add(*reply.ignored())
    return await respond(request, context, reply.body, reply)


def _add_model_routes(router: APIRouter, mesh: Mesh) -> None:
    @router.get("/v1/models", **_gives(shapes.ModelList))
    async def list_models(request: Request) -> Response:
        # chat-ui uses the first model by default.
        default = state_of(request).model_for(None)
        models = await served_models(mesh)
        models.sort(
            key=lambda m: (
                default not in m.names,
                CAPABILITY_CHAT not in m.capabilities,
                bool(m.parent),
            )
        )
        entries, uses = {}, Counter(name for model in models for name in model.names)
        for name, model in ((name, one) for one in models for name in one.names):
            is_plain = model.parent and uses[name] == 1  # there may be a thousand such
            with suppress(TokenloomError):  # an alias that two models share names neither
                named = model if is_plain else await describe(mesh, name)
                entries[name] = model_entry(name, named, request.headers)
        return JSONResponse(shapes.ModelList(object="list", data=list(entries.values())))

    @router.get("/v1/models/{name:path}", **_gives(shapes.ModelEntry))
    async def get_model(request: Request, name: str) -> Response:
        model = await describe(mesh, name)
        return JSONResponse(model_entry(name or model.names[0], model, request.headers))

    @router.post("/v1/embeddings", **_gives(shapes.EmbeddingList, body=EmbeddingBody))
    async def embed(request: Request) -> Response:
        body = await bodies.read(request, EmbeddingBody)
        with naming_fields(body.field_names()):
            wanted = await bodies.build(request, body.request)
            response = await mesh.awaiting(mesh.embed, wanted, body.timeout)
        return await json_response(embeddings.embedding_list(response, body))

    @router.post("/v1/tokenize", **_gives(shapes.Tokens, body=TokenizeBody))
    async def tokenize(request: Request) -> Response:
        return await tokenizing.tokenize(request, mesh, await bodies.read(request, TokenizeBody))

    @router.post("/detokenize", include_in_schema=False)  # vLLM's path
    @router.post("/v1/detokenize", **_gives(shapes.Prompt, body=DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        return await tokenizing.detokenize(request, mesh)


def _base_url_hint(path: str) -> str:
    if re.fullmatch(r"(/v1)?/api/(chat|generate|embed|embeddings|tags|show|ps|version)/?", path):
        return "That is Ollama's API. Use the client's OpenAI mode, with a base URL ending in /v1"
    if path.rstrip("/") == "/v1":
        return "That is the base URL for an OpenAI client. /v1/models lists the models"
    if path.startswith("/v1/v1/") and not path.startswith("/v1/v1/messages"):
        return "This client adds /v1 itself, so its base URL must not end in /v1"
    if re.search(r"/(completions|embeddings|models|responses)/?$", path):
        return "An OpenAI client's base URL must be the server's address followed by /v1"
    return ""


DIALECT = Dialect(
    routes=_routes,
    error_body=error_body,
    base_url_hint=_base_url_hint,
    model_routes=("/v1/models", "/v1/chat/completions", "/v1/completions", "/v1/embeddings"),
    model_suffix=f":{PROVIDER}",
)

"""/v1/messages and /v1/messages/count_tokens."""

from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from tokenloom_gateway.dialects.anthropic import shapes
from tokenloom_gateway.dialects.anthropic.replies import MessageReply, error_body
from tokenloom_gateway.dialects.anthropic.requests import MessagesBody
from tokenloom_gateway.dialects.common.dialect import Dialect, RouteContext
from tokenloom_gateway.dialects.common.documented import documented
from tokenloom_gateway.dialects.common.generating import (
    respond,
    start_chat,
    tokens_of,
    tried_again_if_broken,
)
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.field_names import naming_fields
from tokenloom_gateway.request_state import state_of

_PREFIX = "/v1/messages"

_gives = partial(documented, error=shapes.Error, body=MessagesBody)


def _routes(context: RouteContext) -> APIRouter:
    router = APIRouter(prefix=_PREFIX, tags=["Anthropic"])
    mesh = context.mesh

    @router.post("", **_gives(shapes.Message, streams=True))
    @tried_again_if_broken
    async def create_message(request: Request) -> Response:
        body = await bodies.read(request, MessagesBody)
        choices = await start_chat(request, mesh, body, body.turns)
        counts_cache = await bodies.build(request, body.asks_for_caching)
        key = state_of(request).reply_key
        reply = MessageReply(choices, key, body.model, body.thinks, counts_cache)
        return await respond(request, context, body, reply)

    @router.post("/count_tokens", **_gives(shapes.TokenCount))
    async def count_tokens(request: Request) -> Response:
        body = await bodies.read(request, MessagesBody)
        with naming_fields(body.field_names()):
            tokens = await tokens_of(request, mesh, body.turns, body.options, body=body)
        return JSONResponse(shapes.TokenCount(input_tokens=len(tokens.token_ids)))

    return router


def _base_url_hint(path: str) -> str:
    doubled = path.startswith("/v1/v1/")
    return "An Anthropic client's base URL must not end in /v1" if doubled else ""


DIALECT = Dialect(
    routes=_routes,
    error_body=error_body,
    path_prefix=_PREFIX,
    base_url_hint=_base_url_hint,
    key_header="x-api-key",
)

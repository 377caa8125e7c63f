"""/v1/responses."""

from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import Response

from tokenloom import TokenloomError
from tokenloom_gateway.dialects.common.dialect import Dialect, RouteContext
from tokenloom_gateway.dialects.common.documented import documented
from tokenloom_gateway.dialects.common.generating import (
    respond,
    start_chat,
    tried_again_if_broken,
)
from tokenloom_gateway.dialects.common.models import describe
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.resuming import reconnection_of
from tokenloom_gateway.dialects.openai.replies import error_body
from tokenloom_gateway.dialects.openai.shapes import Error
from tokenloom_gateway.dialects.responses import shapes
from tokenloom_gateway.dialects.responses.replies import ResponsesReply
from tokenloom_gateway.dialects.responses.requests import ResponsesBody
from tokenloom_gateway.dialects.responses.stored import background, ids, records, references
from tokenloom_gateway.dialects.responses.stored import routes as stored_routes
from tokenloom_gateway.request_state import state_of

_AI_SDK_ADVICE = (
    ". With the Vercel AI SDK, pass providerOptions: { openai: { store: false } }, or use "
    "openai.chat(MODEL)"
)
_gives = partial(documented, error=Error)


def _routes(context: RouteContext) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/responses", **_gives(shapes.Response, body=ResponsesBody, streams=True))
    @tried_again_if_broken
    async def create_response(request: Request) -> Response:
        body = await bodies.read(request, ResponsesBody)
        state, store, saved = state_of(request), context.store, await request.body()
        if not store.exists:
            _do_without_store(request, context, body)
        if body.background:
            if resumption := await reconnection_of(request, body.stream):
                # It only reads what the store has, so it needs no worker and costs its key nothing.
                stored = await records.load(store, ids.response_id(state.reply_key))
                resumed = await background.BackgroundReply.of(context, stored, True, resumption)
                return await respond(request, context, body, resumed)
            model = await describe(context.mesh, body.model or "")
            body.model = body.model or model.names[0]
            whole = await references.written_out(request, context, body)
            return await background.create(request, context, *whole, model)
        if body.previous_response_id or body.references():
            body, saved = await references.written_out(request, context, body)
        choices = await start_chat(request, context.mesh, body, body.turns)
        stores = store.exists and body.store is not False
        save = partial(records.save, store, body, saved) if stores else None
        reply = ResponsesReply(choices, body, state.reply_key, state.created_at, save)
        return await respond(request, context, body, reply)

    stored_routes.add_routes(router, context)
    return router


def _do_without_store(request: Request, context: RouteContext, body: ResponsesBody) -> None:
    if body.background:
        context.store.require("background", "background")
    if body.previous_response_id:
        context.store.require("previous_response_id", "previous_response_id")
    for field in (f"input[{index}]" for index in body.references()):
        try:
            context.store.require(f"{field} is an item_reference, which", field)
        except TokenloomError as error:
            error.message += _AI_SDK_ADVICE
            raise
    if body.store:  # a hint: some clients always send it
        state_of(request).ignored.add("store")


DIALECT = Dialect(routes=_routes, error_body=error_body)

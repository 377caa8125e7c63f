"""/v1/responses/ID: reading, cancelling and deleting."""

from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from tokenloom.internal.rpc.callers import current_caller
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.v1.store_pb2 import CancelResponseRequest, DeleteResponseRequest, StoredResponse
from tokenloom.v1.store_pb2_grpc import StoreServiceStub
from tokenloom_gateway.dialects.common.dialect import RouteContext
from tokenloom_gateway.dialects.common.documented import documented
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.sse import EventStream
from tokenloom_gateway.dialects.openai.shapes import Error
from tokenloom_gateway.dialects.responses import shapes
from tokenloom_gateway.dialects.responses.stored import ids, records
from tokenloom_gateway.dialects.responses.stored.background import BackgroundReply
from tokenloom_gateway.limits.json_output import PIECE_BYTES, LongList, LongText, json_response
from tokenloom_gateway.limits.lanes import LANES
from tokenloom_gateway.request_state import state_of

Query = TypeVar("Query", bound=BaseModel)

_PATH = "/v1/responses/{response_id}"
_gives = partial(documented, error=Error)


class _Retrieval(BaseModel):
    stream: bool = False
    starting_after: Annotated[int, Field(ge=-1)] | None = None


class _Listing(BaseModel):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def add_routes(router: APIRouter, context: RouteContext) -> None:
    store = context.store

    async def load(response_id: str, reply_only: bool = True) -> StoredResponse:
        store.require("reading a response")
        return await records.load(store, response_id, reply_only)

    async def as_it_is(stored: StoredResponse) -> Response:
        if stored.reply:
            return Response(stored.reply, media_type="application/json")
        reply = await BackgroundReply.of(context, stored, wait=False)
        return await json_response(await reply.so_far())

    @router.get(_PATH, **_gives(shapes.Response, streams=True))
    async def get_response(request: Request, response_id: str) -> Response:
        """With `stream=true`, a background response's events, from `starting_after` on."""
        query = _query(request, _Retrieval)
        if query.starting_after is not None and not query.stream:
            raise invalid("starting_after", "needs stream=true")
        stored = await load(response_id)
        if not query.stream:
            return await as_it_is(stored)
        if stored.reply:
            raise invalid("stream", 'needs a response that was made with "background": true')
        await request.body()  # only then is a disconnection noticed
        reply = await BackgroundReply.of(context, stored, wait=True)
        events = reply.events_after(-1 if query.starting_after is None else query.starting_after)
        return EventStream(events, {}, context.ping_seconds, on_close=reply.choices.cancel)

    @router.get(f"{_PATH}/input_items", **_gives(shapes.ItemList))
    async def list_input_items(request: Request, response_id: str) -> Response:
        """Takes `after`, `limit` and `order`."""
        query = _query(request, _Listing)
        async with LANES.histories.held():
            stored = await load(response_id, reply_only=False)
            items = await records.input_items_of(stored)
        if query.order == "desc":
            items.reverse()
        if query.after is not None:
            if query.after not in (listed := [item["id"] for item in items]):
                raise invalid("after", f"names {quoted(query.after)}, which is not an input item")
            del items[: listed.index(query.after) + 1]
        page = items[: query.limit]
        written = await LANES.run(len(stored.request), lambda: _in_pieces(page))
        listing = shapes.ItemList(
            object="list",
            data=LongList(lambda: written, batch=1),
            first_id=page[0]["id"] if page else "",
            last_id=page[-1]["id"] if page else "",
            has_more=len(items) > len(page),
        )
        return await json_response(listing)

    @router.post(f"{_PATH}/cancel", **_gives(shapes.Response))
    async def cancel_response(response_id: str) -> Response:
        if (stored := await load(response_id)).reply:
            raise invalid("response_id", 'must name a response made with "background": true')
        cancel = CancelResponseRequest(owner=current_caller.get(), id=response_id)
        await store.call(lambda channel: StoreServiceStub(channel).CancelResponse, cancel)
        return await as_it_is(stored)

    @router.delete(_PATH, **_gives(shapes.Deleted))
    async def delete_response(response_id: str) -> Response:
        store.require("deleting a response")
        ids.key_of(response_id)
        delete = DeleteResponseRequest(owner=current_caller.get(), id=response_id)
        await store.call(lambda channel: StoreServiceStub(channel).DeleteResponse, delete)
        return JSONResponse(shapes.Deleted(id=response_id, object="response", deleted=True))


def _in_pieces(value: Any) -> Any:
    """An item may hold an image of many megabytes."""
    if isinstance(value, dict):
        return {name: _in_pieces(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_in_pieces, value))
    return LongText(value) if isinstance(value, str) and len(value) > PIECE_BYTES else value


def _query(request: Request, model: type[Query]) -> Query:
    given = dict(request.query_params)
    state_of(request).ignored.add_unknown(name for name in given if name not in model.model_fields)
    return bodies.validate(model, given)

"""Saves responses, and reads them back with their items."""

from collections.abc import Mapping

from pydantic_core import from_json

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.callers import current_caller
from tokenloom.internal.rpc.transport import MAX_REQUEST_BYTES
from tokenloom.v1.store_pb2 import GetResponseRequest, PutResponseRequest, StoredResponse
from tokenloom.v1.store_pb2_grpc import StoreServiceStub
from tokenloom_gateway.dialects.common.dialect import RouteContext
from tokenloom_gateway.dialects.common.images.content import IMAGE_PARTS
from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.dialects.responses import shapes
from tokenloom_gateway.dialects.responses.items import as_items
from tokenloom_gateway.dialects.responses.requests import ResponsesBody
from tokenloom_gateway.dialects.responses.stored import ids
from tokenloom_gateway.dialects.responses.stored.background import BackgroundReply
from tokenloom_gateway.limits import json_input
from tokenloom_gateway.limits.json_output import PIECE_BYTES, pieces
from tokenloom_gateway.limits.lanes import LANES
from tokenloom_gateway.store.client import PATIENCE_SECONDS, StoreClient

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


async def save(
    store: StoreClient, body: ResponsesBody, request: bytes, response: shapes.Response
) -> None:
    try:
        if (reply := await _encoded(response)) is None:
            if body.store:
                problem = f"it is larger than the limit of {MAX_REQUEST_BYTES} bytes"
                raise Reason.REPLY_TOO_LARGE.error(problem)
            response["store"] = False
            return
        stored = StoredResponse(
            id=response["id"], created_at=response["created_at"], request=request, reply=reply
        )
        await store.call(
            lambda channel: StoreServiceStub(channel).PutResponse,
            PutResponseRequest(owner=current_caller.get(), response=stored),
            store.stream_patience if body.stream else PATIENCE_SECONDS,
        )
    except TokenloomError as error:
        advice = 'To do without, send "store": false'
        error.message = f"the response cannot be stored: {error.message}. {advice}"
        raise


async def load(store: StoreClient, id_: str, reply_only: bool = False) -> StoredResponse:
    ids.key_of(id_)
    request = GetResponseRequest(owner=current_caller.get(), id=id_, reply_only=reply_only)
    reply = await store.call(lambda channel: StoreServiceStub(channel).GetResponse, request)
    stored: StoredResponse = reply.response
    return stored


async def reply_of(context: RouteContext, stored: StoredResponse) -> Json:
    """As it is now, in plain JSON values."""
    encoded = stored.reply
    if not encoded:
        reply = await BackgroundReply.of(context, stored, wait=False)
        if (made := await _encoded(await reply.so_far())) is None:
            problem = f"is larger than the limit of {MAX_REQUEST_BYTES} bytes for an input"
            raise Reason.REPLY_TOO_LARGE.error(f"the response {stored.id} {problem}")
        encoded = made
    parsed: Json = await LANES.run(len(encoded), lambda: from_json(encoded))
    return parsed


async def input_items_of(stored: StoredResponse) -> list[Json]:
    """The whole conversation that the model was given, each item with an id and a type."""

    def parse() -> list[Json]:
        key, seen, items = ids.key_of(stored.id), set(), []
        for index, given in enumerate(as_items(json_input.loads(stored.request)["input"])):
            item = _in_full(given)
            if not isinstance(item.get("id"), str) or item["id"] in seen:
                prefix = _ID_PREFIXES.get(item["type"], "item")
                item["id"] = ids.input_item_id(prefix, key, index)
            seen.add(item["id"])
            items.append(item)
        return items

    return await LANES.run(len(stored.request), parse)


def _in_full(given: Json) -> Json:
    """With the fields that a request may leave out, and a listing may not."""
    item: Json = {"type": "message", "status": "completed"}
    item |= {name: value for name, value in given.items() if value is not None}
    if item["type"] not in ("message", "reasoning"):
        return item
    kind = "output_text" if item.get("role") == "assistant" else "input_text"
    if item["type"] == "reasoning":
        kind = "reasoning_text"
        item.setdefault("summary", [])
    content = item.get("content", [])
    parts = [{"type": kind, "text": content}] if isinstance(content, str) else content
    more: Json = {"annotations": []} if kind == "output_text" else {}
    return item | {"content": [_part_in_full(part, kind, more) for part in parts]}


def _part_in_full(part: Json, text_kind: str, more: Json) -> Json:
    if part["type"] in IMAGE_PARTS:
        return {"detail": "auto"} | part
    return part if part["type"] == "refusal" else more | part | {"type": text_kind}


async def _encoded(response: Mapping[str, object]) -> bytes | None:
    """None if it is too large for the store."""
    encoded = bytearray()
    for piece in pieces(response):
        encoded += piece
        if len(encoded) > MAX_REQUEST_BYTES:
            return None
        if len(piece) >= PIECE_BYTES:
            await LANES.take_turn()
    return bytes(encoded)

"""Expands what a request refers to: its previous response, and items that it names by id."""

import asyncio
from collections import defaultdict

from pydantic_core import to_json
from starlette.requests import Request

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom.internal.rpc.transport import MAX_BODY_WITH_IMAGES_BYTES
from tokenloom_gateway.dialects.common.dialect import RouteContext
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.dialects.responses.items import as_items
from tokenloom_gateway.dialects.responses.requests import ResponsesBody
from tokenloom_gateway.dialects.responses.stored import ids, records
from tokenloom_gateway.limits import json_input
from tokenloom_gateway.limits.lanes import LANES

_PREVIOUS = "previous_response_id"
_READS_AT_ONCE = 4


async def expand(
    request: Request, context: RouteContext, body: ResponsesBody
) -> tuple[ResponsesBody, bytes]:
    """The body with the whole conversation as its input, and that body as JSON.

    Each response keeps its own copy, so it outlives the expiry or deletion of earlier ones.
    """
    async with LANES.histories.held():
        return await _written_out(request, context, body)


async def _written_out(
    request: Request, context: RouteContext, body: ResponsesBody
) -> tuple[ResponsesBody, bytes]:
    raw, budget = await request.body(), _Budget()
    budget.spend(len(raw))
    given = await LANES.run(len(raw), lambda: json_input.loads(raw))
    items = as_items(given["input"])
    for index, item in (await _referenced(context, body.references(), budget)).items():
        items[index] = item
    if body.previous_response_id:
        items = await _conversation(context, body.previous_response_id, budget) + items

    def rebuild() -> tuple[ResponsesBody, bytes]:
        fields = given | {"model": body.model, "input": items}
        fields = {name: value for name, value in fields.items() if value is not None}
        saved = to_json(fields, inf_nan_mode="constants")
        _check_size(len(saved), bodies.size_limit(saved))
        # Read as it will be from the store, or one with too many values could never be read back.
        return bodies.validate(ResponsesBody, json_input.loads(saved)), saved

    return await LANES.run(budget.spent_bytes, rebuild)


class _Budget:
    def __init__(self) -> None:
        self.spent_bytes = 0

    def spend(self, size_bytes: int) -> None:
        self.spent_bytes += size_bytes
        _check_size(self.spent_bytes, MAX_BODY_WITH_IMAGES_BYTES)


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        problem = f"is larger than the limit of {limit_bytes} bytes, with its history"
        raise invalid("input", problem, Reason.REQUEST_TOO_LARGE)


async def _conversation(context: RouteContext, id_: str, budget: _Budget) -> list[Json]:
    try:
        stored = await records.load(context.store, id_)
        reply = await records.reply_of(context, stored)
    except TokenloomError as error:
        if error.reason != Reason.NOT_STORED:
            raise
        raise Reason.PREVIOUS_RESPONSE_NOT_FOUND.error(error.message, _PREVIOUS) from None
    if reply["status"] in ("queued", "in_progress"):
        raise invalid(_PREVIOUS, "names a response that has not ended: wait for it, or cancel it")
    output = list(map(_as_input, reply["output"]))
    budget.spend(len(stored.request) + len(to_json(output)))
    return await records.input_items_of(stored) + output


async def _referenced(
    context: RouteContext, references: dict[int, str], budget: _Budget
) -> dict[int, Json]:
    """`references` and the result are keyed by index in `input`. Each response is read once."""
    places: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
    for index, id_ in references.items():
        if not (home := ids.home_of(id_)):
            raise ids.no_such_item(id_, f"input[{index}]")
        places[home].append(index)
    found, homes = {}, iter(places)

    async def read() -> None:
        for home in homes:
            items = await _items_by_id(context, *home)
            for index in places[home]:
                if (item := items.get(references[index])) is None:
                    raise ids.no_such_item(references[index], f"input[{index}]")
                budget.spend(len(to_json(item)))
                found[index] = item

    readers = [asyncio.create_task(read()) for _ in range(min(_READS_AT_ONCE, len(places)))]
    try:
        await asyncio.gather(*readers)
    finally:
        for reader in readers:
            reader.cancel()
    return found


async def _items_by_id(context: RouteContext, response_id: str, inputs: bool) -> dict[str, Json]:
    try:
        stored = await records.load(context.store, response_id, reply_only=not inputs)
        if inputs:
            return {item["id"]: item for item in await records.input_items_of(stored)}
        output = (await records.reply_of(context, stored))["output"]
    except TokenloomError as error:
        if error.reason != Reason.NOT_STORED:
            raise
        return {}
    return {item["id"]: _as_input(item) for item in output if item["status"] != "in_progress"}


def _as_input(item: Json) -> Json:
    for part in item.get("content", ()):
        part.pop("logprobs", None)
    return item

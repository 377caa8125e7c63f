"""Resumable streams in any dialect: reads the two headers, skips events and gives the rest ids."""

import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from starlette.requests import Request

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.requests import json_text
from tokenloom.internal.resuming.resumption import Resumption
from tokenloom.internal.rpc.callers import current_caller
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom_gateway.limits import json_input
from tokenloom_gateway.limits.lanes import LANES
from tokenloom_gateway.request_state import state_of

RESUMABLE_HEADER, LAST_ID_HEADER = "x-tokenloom-resumable", "Last-Event-ID"

_EVENT_END = b"\n\n"  # a chunk is an event or a piece of one, and JSON has no raw line breaks
_LONG_CHARS = 2**16
_SKIPPED_PER_TURN = 256  # chunks, after which other streams get the event loop


async def resumption_of(request: Request, stream: bool, fetched: str = "") -> Resumption | None:
    """None for an ordinary reply. A resumed one takes the key and the time of its first request.

    `fetched` is a digest of what the request's URLs gave, which must be the same too.
    """
    state, last_id = state_of(request), request.headers.get(LAST_ID_HEADER)
    wanted = request.headers.get(RESUMABLE_HEADER) or "false"
    if wanted.lower() not in ("true", "false"):
        raise invalid(RESUMABLE_HEADER, f"must be true or false, not {quoted(wanted)}")
    if not last_id and wanted.lower() == "false":
        return None
    if not stream:
        if last_id:
            raise invalid(LAST_ID_HEADER, "resumes a stream, but this request asks for none")
        state.ignored.add(RESUMABLE_HEADER)  # a client may send it with all of its requests
        return None
    raw = await request.body()
    identity = partial(_identity, request.scope["path"], state.path_model, raw)
    try:
        resumption = Resumption(
            request.app.state.mesh_token,
            await LANES.run(len(raw), identity) + fetched.encode(),
            current_caller.get(),
            LAST_ID_HEADER,
            last_id,
            (bytes.fromhex(state.reply_key), state.created_at),
        )
    except TokenloomError as error:
        if fetched and error.reason == Reason.REQUEST_CHANGED:
            error.message += ". If it is unchanged, an image's URL now gives other bytes"
        raise
    state.reply_key, state.created_at = resumption.head.reply_key.hex(), resumption.head.created_at
    return resumption


async def reconnection_of(request: Request, stream: bool) -> Resumption | None:
    """As `resumption_of`, but None for a stream's first request too."""
    return await resumption_of(request, stream) if request.headers.get(LAST_ID_HEADER) else None


def _identity(path: str, model: str | None, raw: bytes) -> bytes:
    """The same for a body that has been parsed and written again, in any language."""
    fields = {name: value for name, value in json_input.loads(raw).items() if value is not None}
    return json_text([path, model, _canonical(fields)]).encode()


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, str) and len(value) > _LONG_CHARS:  # hashing lets go of the GIL
        return {"sha256": hashlib.sha256(value.encode()).hexdigest()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


async def skip_delivered(events: AsyncGenerator[bytes], resumption: Resumption) -> None:
    """Raises unless `events` begins as the stream that the caller has read."""
    count = chunks = 0
    if resumption.delivered:
        async for chunk in events:
            count += chunk.endswith(_EVENT_END)
            if count == resumption.delivered or resumption.failure:
                break
            if not (chunks := chunks + 1) % _SKIPPED_PER_TURN:
                await LANES.take_turn()
    resumption.verify(count)


def with_ids(events: AsyncGenerator[bytes], resumption: Resumption) -> AsyncGenerator[bytes]:
    """The id is an event's last line, so a reader that has the id has the whole event.

    The events that tell of a failure repeat the last id, so that the stream can go on from there.
    """

    async def numbered(count: int, id_: bytes) -> AsyncGenerator[bytes]:
        async with aclosing(events):
            async for chunk in events:
                if not chunk.endswith(_EVENT_END):
                    yield chunk
                    continue
                if not resumption.failure:
                    id_ = resumption.event_id(count := count + 1)
                yield b"%bid: %b\n\n" % (chunk[:-1], id_)

    return numbered(resumption.delivered, resumption.event_id(resumption.delivered))

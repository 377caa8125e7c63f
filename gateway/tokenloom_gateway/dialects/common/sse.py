"""Server-sent events."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing
from json.encoder import encode_basestring_ascii

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom_gateway.limits.json_output import PIECE_BYTES, pieces
from tokenloom_gateway.limits.lanes import LANES
from tokenloom_gateway.request_state import state_of

PING = b": ping\n\n"
# Once OpenAI's Python client has seen an id, it takes any blank line for an event, and fails.
PING_BETWEEN_IDS = b": ping\n"

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds events back
}
_BODY = "http.response.body"
_LONG_BYTES = 4096  # the next chunk may take long to make too
_END = b"\n\n"
_NOT_ASCII = re.compile("[^\0-\x7f]+")
_to_ascii_json = json.JSONEncoder(separators=(",", ":")).encode


def event(data: object) -> bytes:
    encoded = to_json(data)
    # All ASCII: some clients split lines at U+2028 and U+0085.
    return b"data: %b\n\n" % (encoded if encoded.isascii() else _to_ascii_json(data).encode())


def named_event(data: Mapping[str, object]) -> bytes:
    return f"event: {data['type']}\n".encode() + event(data)


def long_named_event(data: Mapping[str, object]) -> Iterator[bytes]:
    """In pieces. `data` may hold LongLists and LongTexts."""
    yield f"event: {data['type']}\ndata: ".encode()
    for text in map(bytes.decode, pieces(data)):
        for start in range(0, len(text), PIECE_BYTES):
            yield _NOT_ASCII.sub(_escaped, text[start : start + PIECE_BYTES]).encode()
    yield _END


def _escaped(characters: re.Match[str]) -> str:
    return encode_basestring_ascii(characters[0])[1:-1]


def template(event_of: Callable[[str], bytes]) -> Callable[[str], bytes]:
    """A quicker `event_of`, for events that differ only in one string."""
    hole = secrets.token_hex(16)
    before, after = event_of(hole).split(f'"{hole}"'.encode())
    return lambda text: before + encode_basestring_ascii(text).encode() + after


class EventStream(Response):
    """Sends `events`, and a comment whenever they pause. `on_close` always runs at the end."""

    def __init__(
        self,
        events: AsyncGenerator[bytes],
        headers: Mapping[str, str],
        ping_seconds: float,
        on_close: Callable[[], object],
        ping: bytes = PING,
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({**_HEADERS, **headers})
        self._events = events
        self._ping_seconds = ping_seconds
        self._on_close = on_close
        self._ping = ping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        last_write = loop.time()
        chunk = sent = _END  # they differ while the writer waits for a slow reader
        # No middleware looks at a body, and each layer would cost every token a call.
        send_body = state_of(scope).server_send

        async def write_events() -> None:
            nonlocal last_write, chunk, sent
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with aclosing(self._events):
                async for chunk in self._events:
                    await send_body({"type": _BODY, "body": chunk, "more_body": True})
                    last_write, sent = loop.time(), chunk
                    if len(chunk) > _LONG_BYTES:
                        await LANES.take_turn()

        # In a task of its own, or each token would resume the framework's whole call stack.
        writer = asyncio.create_task(write_events())
        try:
            while self._ping_seconds and not writer.done():
                await asyncio.wait([writer], timeout=last_write + self._ping_seconds - loop.time())
                if loop.time() >= last_write + self._ping_seconds and not writer.done():
                    # A ping that waited behind the writer could land inside a later event.
                    if sent is chunk and chunk.endswith(_END):
                        await send_body({"type": _BODY, "body": self._ping, "more_body": True})
                    last_write = loop.time()
            await writer
        finally:
            writer.cancel()
            self._on_close()
        await send({"type": _BODY, "body": b"", "more_body": False})

"""Server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds events back
}
_encode = json.JSONEncoder(separators=(",", ":")).encode


def event(data: object) -> bytes:
    # All ASCII: some clients split lines at U+2028 and U+0085.
    return f"data: {_encode(data)}\n\n".encode()


def named_event(data: Mapping[str, object]) -> bytes:
    return f"event: {data['type']}\n".encode() + event(data)


class EventStream(Response):
    """Sends `events`, and a comment whenever they pause. `on_close` runs however it ends."""

    def __init__(
        self,
        events: AsyncGenerator[bytes],
        headers: Mapping[str, str],
        ping_seconds: float,
        on_close: Callable[[], object],
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({**_HEADERS, **headers})
        self._events = events
        self._ping_seconds = ping_seconds
        self._on_close = on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        last_write = loop.time()

        async def write(chunk: bytes, more: bool = True) -> None:
            nonlocal last_write
            await send({"type": "http.response.body", "body": chunk, "more_body": more})
            last_write = loop.time()

        async def ping() -> None:
            while self._ping_seconds:
                if (wait := last_write + self._ping_seconds - loop.time()) > 0:
                    await asyncio.sleep(wait)
                else:
                    await write(b": ping\n\n")

        pinger = asyncio.create_task(ping())
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with aclosing(self._events):
                async for chunk in self._events:
                    await write(chunk)
        finally:
            pinger.cancel()
            self._on_close()
        await write(b"", more=False)

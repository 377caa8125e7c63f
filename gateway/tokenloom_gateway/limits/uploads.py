"""Receives a request's body when its route asks, and cancels the request when its client leaves."""

import asyncio
import traceback
from collections.abc import AsyncGenerator
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.transport import MAX_REQUEST_BYTES
from tokenloom_gateway.limits import protocol
from tokenloom_gateway.limits.gzip_input import ENCODINGS, Inflater
from tokenloom_gateway.limits.lanes import LANES, Release, Slots

MIN_BYTES_PER_SECOND = 500
# While other bodies wait for room in its lane, a body must bring so many bytes in each period.
CROWDED_BYTES, CROWDED_SECONDS = 16 * 1024, 2


async def run_with_body(app: ASGIApp, scope: Scope, upload: "Upload", send: Send) -> None:
    watcher: asyncio.Task[None] | None = None

    async def receive_body() -> Message:
        nonlocal watcher
        headers = Headers(scope=scope)
        compressed = headers.get("content-encoding", "").lower() in ENCODINGS
        body = await upload.read(int(headers.get("content-length", 0)), compressed)
        watcher = asyncio.create_task(watch())
        return {"type": "http.request", "body": body}

    async def watch() -> None:
        await upload.await_disconnect()
        lifetime.reschedule(0)

    try:
        async with asyncio.timeout(None) as lifetime:
            try:
                with suppress(ClientDisconnect):
                    await app(scope, receive_body, send)
            finally:
                upload.leave_lane()
                if watcher:
                    watcher.cancel()
    except TimeoutError:
        if not lifetime.expired():
            raise
    except TokenloomError as error:
        _free_locals(error)
        raise


def _free_locals(error: BaseException | None) -> None:
    """An error that crossed a future is in a cycle, and would keep the parsed body alive."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class Upload:
    """A large body holds a place in its lane from its first bytes until it has been parsed."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._lane: Slots | None = None
        self._release: Release | None = None
        self._size = 0  # as it was sent
        self.limit_bytes = MAX_REQUEST_BYTES  # a route that takes images raises it

    async def read(self, declared: int, compressed: bool = False) -> bytes:
        """`declared` is the Content-Length, or 0 for a chunked body."""
        failures.check_size(declared, self.limit_bytes)
        self._clock = asyncio.get_running_loop().time
        self._restart_clock()
        body, inflater = bytearray(), Inflater() if compressed else None
        while (message := await self._next_message())["type"] == "http.request":
            data, last = message.get("body", b""), not message.get("more_body")
            if not self._size and data.startswith(b"{"):  # a proxy decoded it, and left the header
                inflater = None
            self._size, self._heard_at = self._size + len(data), self._clock()
            for piece in inflater.steps(data, last) if inflater else (data,):
                body += piece
                await self._make_room(max(declared, self._size, len(body)))
                if inflater:
                    await LANES.take_turn()
            if last:
                return bytes(body)
        raise ClientDisconnect

    async def pieces(self, compressed: bool) -> AsyncGenerator[bytes]:
        """A file's body as it comes. The reader limits its size, and keeps little of it."""
        self._clock = asyncio.get_running_loop().time
        await self._enter(LANES.files)
        inflater = Inflater() if compressed else None
        while (message := await self._next_message())["type"] == "http.request":
            data, last = message.get("body", b""), not message.get("more_body")
            self._size, received_at = self._size + len(data), self._clock()
            for piece in inflater.steps(data, last) if inflater else (data,):
                yield piece
                await LANES.take_turn()
            if last:
                return
            # The reader's time is not the caller's fault.
            self._heard_at = self._clock()
            self._began_at += self._heard_at - received_at
            self._checked_at += self._heard_at - received_at
        raise ClientDisconnect

    async def _make_room(self, size_bytes: int) -> None:
        failures.check_size(size_bytes, self.limit_bytes)
        if lane := LANES.of(size_bytes):
            await self._enter(lane.bodies)

    async def _enter(self, lane: Slots) -> None:
        if lane is not self._lane:
            release = await lane.acquire()
            self.leave_lane()  # a chunked or compressed body outgrows its lanes
            self._lane, self._release = lane, release
            self._restart_clock()

    async def await_disconnect(self) -> None:
        await self._receive()  # after the body, only a disconnect can come

    def leave_lane(self) -> None:
        if self._release:
            self._release()
        self._lane = self._release = None

    def _restart_clock(self) -> None:
        """Time spent waiting for a lane is not the caller's fault."""
        self._began_at = self._heard_at = self._checked_at = self._clock()
        self._checked_size = self._size

    async def _next_message(self) -> Message:
        while True:
            if self._clock() >= self._checked_at + CROWDED_SECONDS:
                self._check_pace()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._checked_at + CROWDED_SECONDS):
                    return await self._receive()

    def _check_pace(self) -> None:
        now, patience = self._clock(), protocol.SILENCE_SECONDS
        if now - self._heard_at >= patience:
            raise Reason.REQUEST_TIMEOUT.error(
                f"the body stalled for longer than the limit of {patience} s"
            )
        if now - self._began_at > patience + self._size / MIN_BYTES_PER_SECOND:
            problem = (
                f"the body came slower than the limit of {MIN_BYTES_PER_SECOND} bytes a second"
            )
            raise Reason.REQUEST_TIMEOUT.error(problem)
        crowded = self._lane and self._lane.wanted
        if crowded and self._size - self._checked_size < CROWDED_BYTES:
            raise Reason.REQUEST_TIMEOUT.error(
                f"the body came slower than {CROWDED_BYTES} bytes in {CROWDED_SECONDS} s, "
                "which is the limit while other large bodies wait"
            )
        self._checked_at, self._checked_size = now, self._size

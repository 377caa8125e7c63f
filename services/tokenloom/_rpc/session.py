"""The server's end of one Generate stream: ids, credit, heartbeats and the outgoing queue."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from tokenloom._errors import TokenloomError
from tokenloom._rpc import failures
from tokenloom._rpc.transport import HEARTBEAT_SECONDS, credit_cost
from tokenloom.v1 import generate_pb2 as pb

# For a caller that sets no window, the session keeps one, and widens it as writes succeed.
_AUTOMATIC_WINDOW = 128
# Events are grouped up to this size, well under the 4 MiB that other gRPC clients accept.
_RESPONSE_BYTES = 2**20

Emit = Callable[[pb.Event], None]


class Handle(Protocol):
    """A live generation. Its methods never wait."""

    def grant(self, tokens: int) -> None: ...

    def update(self, update: pb.Update) -> None: ...

    def finish_here(self) -> None: ...

    def cancel(self) -> None: ...


# Begins a generation whose window is set, or raises TokenloomError. Events are emitted later, on
# the session's event loop.
Backend = Callable[[pb.Start, Emit], Handle]


@dataclass(eq=False)
class _Live:
    id: int
    automatic: bool
    handle: Handle | None = None
    written_since_grant: int = 0


class Session:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._live: dict[int, _Live] = {}
        self._outbox: deque[pb.Event] = deque()
        self._notices: deque[pb.GenerateResponse] = deque()
        self._wake = asyncio.Event()
        self._half_closed = False
        self._going_away = False

    @property
    def idle(self) -> bool:
        return not (self._live or self._outbox)

    def receive(self, request: pb.GenerateRequest) -> None:
        command = request.WhichOneof("command")
        live = self._live.get(request.id)
        if command == "start" and not live:
            self._start(request.id, request.start)
        elif not live or not live.handle:
            return
        elif command == "start":
            self._end(live, failures.invalid("id", "was used again while it was live"))
        elif command == "grant" and not live.automatic:
            live.handle.grant(request.grant.tokens)
        elif command == "update":
            self._update(live, live.handle, request.update)
        elif request.handoff_answer.decision == pb.HANDOFF_DECISION_FINISH_HERE:
            live.handle.finish_here()
        elif command in ("cancel", "handoff_answer"):
            self._end(live, failures.cancelled())
        elif command is None:
            self._end(live, failures.invalid("command", "is missing, or newer than this server"))

    def half_close(self) -> None:
        self._half_closed = True
        for live in list(self._live.values()):
            if live.handle and not live.automatic:
                live.automatic = True
                live.handle.grant(_AUTOMATIC_WINDOW)
        self._wake.set()

    def go_away(self, reason: str) -> None:
        """Refuses new generations, and ends the stream after the live ones."""
        self._going_away = True
        self._notices.append(pb.GenerateResponse(go_away=pb.GoAway(reason=reason)))
        self._wake.set()

    def fail_all(self, error: TokenloomError) -> None:
        for live in list(self._live.values()):
            self._end(live, error)

    async def responses(self) -> AsyncGenerator[pb.GenerateResponse]:
        """What to write. Asking for the next response says that the last one was written."""
        self._beat()
        try:
            while True:
                if self._notices:
                    yield self._notices.popleft()
                elif self._outbox:
                    response = self._take_events()
                    yield response
                    self._widen_automatic_windows(response)
                elif not self._live and (self._half_closed or self._going_away):
                    return
                else:
                    self._wake.clear()
                    await self._wake.wait()
        finally:
            self._next_beat.cancel()
            self.fail_all(failures.cancelled())

    def _start(self, generation_id: int, start: pb.Start) -> None:
        live = self._live[generation_id] = _Live(generation_id, not start.HasField("window"))
        if live.automatic:
            start.window = _AUTOMATIC_WINDOW
        try:
            if self._going_away:
                raise failures.unavailable("draining", "the server is shutting down")
            failures.check_size(start.spec.ByteSize())
            live.handle = self._backend(start, partial(self._emit, live))
        except TokenloomError as error:
            self._end(live, error)

    def _update(self, live: _Live, handle: Handle, update: pb.Update) -> None:
        try:
            failures.check_size(update.ByteSize())
            handle.update(update)
        except TokenloomError as error:
            self._end(live, error)

    def _end(self, live: _Live, error: TokenloomError) -> None:
        self._emit(live, pb.Event(failed=failures.to_proto(error)))
        if live.handle:
            live.handle.cancel()

    def _emit(self, live: _Live, event: pb.Event) -> None:
        if self._live.get(live.id) is not live:
            return  # it has already ended, and its id may be another's by now
        kind = event.WhichOneof("kind")
        if kind in ("finished", "failed"):
            del self._live[live.id]
        elif kind == "handoff" and self._half_closed and live.handle:
            live.handle.finish_here()  # this caller cannot answer
            return
        event.id = live.id
        self._outbox.append(event)
        self._wake.set()

    def _take_events(self) -> pb.GenerateResponse:
        events, size = [], 0
        while self._outbox and size < _RESPONSE_BYTES:
            events.append(self._outbox.popleft())
            size += events[-1].ByteSize()
        return pb.GenerateResponse(events=events)

    def _widen_automatic_windows(self, written: pb.GenerateResponse) -> None:
        for event in written.events:
            live = self._live.get(event.id)
            if live and live.automatic and live.handle and event.HasField("delta"):
                live.written_since_grant += credit_cost(event.delta)
                if live.written_since_grant >= _AUTOMATIC_WINDOW // 2:
                    live.handle.grant(live.written_since_grant)
                    live.written_since_grant = 0

    def _beat(self) -> None:
        if not self._notices:
            self._notices.append(pb.GenerateResponse(heartbeat=pb.Heartbeat()))
            self._wake.set()
        self._next_beat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)

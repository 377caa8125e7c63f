"""The server's end of one Generate stream: ids, credit, heartbeats and the outgoing queue."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from tokenloom import TokenloomError
from tokenloom.internal import images
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.transport import HEARTBEAT_SECONDS, credit_cost
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_service.rpc.incoming import check_lists

# Whatever its caller's credit, a generation runs no further ahead of what has been written.
_UNWRITTEN_TOKENS = 256
# With more than this of events unwritten, or of commands unanswered, no command is read.
_BACKLOG_BYTES = 8 * 2**20
_EVENT_BYTES = 512  # what an event takes, besides its wire form
_COMMAND_BYTES = 4096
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
    credit: float  # the caller's, which the backend has not been given yet; infinite with no window
    unwritten: int = 0  # credit that the backend was given, less the tokens that were written
    handle: Handle | None = None
    unanswered: deque[int] = field(default_factory=deque)  # the sizes of its Start and Updates

    def pass_credit(self) -> int:
        """How much more credit the backend gets now."""
        room = _UNWRITTEN_TOKENS - self.unwritten
        if room < min(self.credit, _UNWRITTEN_TOKENS // 2):  # few large grants, not many small
            return 0
        tokens = int(min(room, self.credit))
        self.credit -= tokens
        self.unwritten += tokens
        return tokens


class Session:
    def __init__(self, backend: Backend, paced: bool = False) -> None:
        """`paced` is for one caller's stream: its commands wait while many are unanswered."""
        self._backend = backend
        self._paced = paced
        self._live: dict[int, _Live] = {}
        self._outbox: deque[tuple[pb.Event, int, _Live | None]] = deque()  # a delta's generation
        self._outbox_bytes = self._unanswered_bytes = 0
        self._notices: deque[pb.GenerateResponse] = deque()
        self._wake = asyncio.Event()
        self._written = asyncio.Event()
        self._half_closed = False
        self._going_away = False

    @property
    def idle(self) -> bool:
        return not (self._live or self._outbox)

    async def await_room(self) -> None:
        """Returns once the next command may be read."""
        while max(self._outbox_bytes, self._unanswered_bytes) > _BACKLOG_BYTES:
            self._written.clear()
            await self._written.wait()

    def refuse(self, generation_id: int, error: TokenloomError) -> None:
        """For a command that could not be read."""
        self._end(self._live.setdefault(generation_id, _Live(generation_id, 0)), error)

    def receive(self, request: pb.GenerateRequest) -> None:
        command = request.WhichOneof("command")
        live = self._live.get(request.id)
        if command == "start" and not live:
            self._start(request.id, request.start)
        elif not live or not live.handle:
            return
        elif command == "start":
            self._end(live, failures.invalid("id", "was used again while it was live"))
        elif command == "grant":
            self._grant(live, request.grant.tokens)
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
            self._grant(live, math.inf)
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
                    response, with_credit = self._take_events()
                    yield response
                    for live in with_credit:
                        self._grant(live, 0)
                    self._written.set()
                elif not self._live and (self._half_closed or self._going_away):
                    return
                else:
                    self._wake.clear()
                    await self._wake.wait()
        finally:
            self._next_beat.cancel()
            self.fail_all(failures.cancelled())

    def _start(self, generation_id: int, start: pb.Start) -> None:
        credit = start.window if start.HasField("window") else math.inf
        live = self._live[generation_id] = _Live(generation_id, credit)
        start.window = live.pass_credit()
        try:
            if self._going_away:
                raise Reason.DRAINING.error("the server is shutting down")
            check_lists(start.spec)
            images.check_sizes(start.spec)
            self._expect_answer(live, start)
            live.handle = self._backend(start, partial(self._emit, live))
        except TokenloomError as error:
            self._end(live, error)

    def _update(self, live: _Live, handle: Handle, update: pb.Update) -> None:
        try:
            failures.check_size(update.ByteSize())
            self._expect_answer(live, update)
            handle.update(update)
        except TokenloomError as error:
            self._end(live, error)

    def _grant(self, live: _Live, tokens: float) -> None:
        live.credit += tokens
        if live.handle and (passed := live.pass_credit()):
            live.handle.grant(passed)

    def _expect_answer(self, live: _Live, command: pb.Start | pb.Update) -> None:
        if self._paced:
            live.unanswered.append(size := _COMMAND_BYTES + command.ByteSize())
            self._unanswered_bytes += size

    def _end(self, live: _Live, error: TokenloomError) -> None:
        handle = live.handle
        self._emit(live, pb.Event(failed=failures.to_proto(error)))
        if handle:
            handle.cancel()

    def _emit(self, live: _Live, event: pb.Event) -> None:
        if self._live.get(live.id) is not live:
            return  # it has already ended, and its id may be another's by now
        kind = event.WhichOneof("kind")
        if kind == "delta":
            pass  # the usual case goes first
        elif kind in ("finished", "failed"):
            del self._live[live.id]
            live.handle = None  # a cycle, which would keep the input until a full collection
            self._unanswered_bytes -= sum(live.unanswered)
        elif kind in ("accepted", "updated") and live.unanswered:
            self._unanswered_bytes -= live.unanswered.popleft()
        elif kind == "handoff" and self._half_closed and live.handle:
            live.handle.finish_here()  # this caller cannot answer
            return
        event.id = live.id
        self._outbox_bytes += (size := event.ByteSize() + _EVENT_BYTES)
        self._outbox.append((event, size, live if kind == "delta" else None))
        self._wake.set()

    def _take_events(self) -> tuple[pb.GenerateResponse, list[_Live]]:
        """Also the generations whose backends may get more credit once it is written."""
        events, with_credit, taken_bytes = [], [], 0
        while self._outbox and taken_bytes < _RESPONSE_BYTES:
            event, size, live = self._outbox.popleft()
            events.append(event)
            taken_bytes += size
            if live:
                live.unwritten -= credit_cost(event.delta)
                if live.credit and live.unwritten <= _UNWRITTEN_TOKENS // 2:
                    with_credit.append(live)
        self._outbox_bytes -= taken_bytes
        return pb.GenerateResponse(events=events), with_credit

    def _beat(self) -> None:
        if not self._notices:
            self._notices.append(pb.GenerateResponse(heartbeat=pb.Heartbeat()))
            self._wake.set()
        self._next_beat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)

"""Hands one generation's events from the mesh's threads to whoever reads it."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from tokenloom._move import Move
from tokenloom.internal.deltas import Answer, JoinedDeltas
from tokenloom.internal.mesh.source import Handle, Source
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.transport import credit_cost
from tokenloom.v1 import generate_pb2 as pb

# How far a worker may run ahead of the reader.
_WINDOW_TOKENS = 128


class _PackedEvents:
    """A queue for events with logprobs, which are several times smaller in their wire form."""

    def __init__(self) -> None:
        self._packed: deque[bytes] = deque()

    def __len__(self) -> int:
        return len(self._packed)

    def append(self, event: pb.Event) -> None:
        self._packed.append(event.SerializeToString())

    def popleft(self) -> pb.Event:
        return pb.Event.FromString(self._packed.popleft())


class Inbox:
    """Credit is granted as events are taken, so a reader that stalls pauses the generation."""

    def __init__(
        self, mesh: Source, start: pb.Start, wake: Callable[[], None], advance: int = 0
    ) -> None:
        """`advance` is credit for deltas that the reader is about to skip."""
        self.accepted = pb.Accepted()
        self.moves: list[Move] = []
        self.finished: pb.Finished | None = None
        self.answer: Answer = JoinedDeltas()  # a reader may replace it before the first delta
        self._wake = wake
        self._wake_wanted = False
        bulky = start.spec.logprobs.top or start.spec.logprobs.prompt
        self._events: deque[pb.Event] | _PackedEvents = _PackedEvents() if bulky else deque()
        # Not the exception: its traceback would keep the reader alive, through its finalizer.
        self._failed: pb.Failed | None = None
        self._taken_since_grant = -advance
        self._ended = False
        self._updates: deque[Future[int]] = deque()
        self._update_lock = threading.Lock()
        start.window = _WINDOW_TOKENS + advance
        self._call: Handle | None = mesh.start(start, self._put)
        if self._ended:
            self._call = None

    def take(self) -> pb.Event | None:
        """The next event. After None, `wake` is called when there is one. Raises a failure."""
        if self._failed:
            raise failures.from_proto(self._failed)
        self._wake_wanted = True  # before looking, or an event could slip in between
        if not self._events:
            return None
        self._wake_wanted = False
        event = self._events.popleft()
        if event.moves:  # walking even an empty field costs an IndexError
            self.moves += map(_move_of, event.moves)
        match event.WhichOneof("kind"):
            case "delta":
                self._keep(event.delta)
            case "accepted":
                # A copy, or it would keep alive the response with all other generations' events.
                self.accepted.CopyFrom(event.accepted)
            case "finished":
                self.finished = event.finished
            case "failed":
                self._failed = event.failed
                raise failures.from_proto(event.failed)
        return event

    def update(self, update: pb.Update) -> Future[int]:
        position: Future[int] = Future()
        position.set_running_or_notify_cancel()  # it cannot be called back once sent
        failures.check_size(update.ByteSize())
        with self._update_lock:  # answers come in the order of sending
            self._updates.append(position)
            if call := self._call:
                call.update(update)
        if self._ended:
            self._abandon_updates()
        return position

    def cancel(self) -> None:
        if call := self._call:
            call.cancel()

    def _keep(self, delta: pb.Delta) -> None:
        self.answer.add(delta)
        self._taken_since_grant += credit_cost(delta)
        if self._taken_since_grant >= _WINDOW_TOKENS // 2 and (call := self._call):
            call.grant(self._taken_since_grant)
            self._taken_since_grant = 0

    def _put(self, event: pb.Event) -> None:
        kind = event.WhichOneof("kind")
        if kind == "updated":
            if event.updated.HasField("refusal"):
                self._updates.popleft().set_exception(failures.from_proto(event.updated.refusal))
            else:
                self._updates.popleft().set_result(event.updated.position)
            return
        if kind in ("finished", "failed"):
            self._ended = True
            self._call = None  # a cycle, which would keep input and answer until a full collection
            self._abandon_updates()
        self._events.append(event)
        if self._wake_wanted:
            self._wake_wanted = False
            self._wake()

    def _abandon_updates(self) -> None:
        message = "the generation ended before the update took effect"
        with suppress(IndexError):
            while True:
                self._updates.popleft().set_exception(Reason.GENERATION_ENDED.error(message))


def _move_of(move: pb.Move) -> Move:
    return Move(
        position=move.position, worker_id=move.worker_id, worker_address=move.worker_address
    )

"""Wraps the host: records the generations that have a recall key, and replays them on request."""

import asyncio

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.resuming.event_log import EventLog
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.transport import credit_cost
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_service.rpc.session import Backend, Emit, Handle
from tokenloom_worker.host.memory.records import Record, Records

_MAX_KEY_BYTES = 64


class Recaller:
    def __init__(self, backend: Backend, worker_id: str, records: Records | None = None) -> None:
        self._backend = backend
        self._worker_id = worker_id
        self._records = records or Records()

    def start(self, start: pb.Start, emit: Emit) -> Handle:
        if not (key := start.recall.key):
            return self._backend(start, emit)
        if len(key) > _MAX_KEY_BYTES:
            raise failures.invalid("recall.key", f"may have {_MAX_KEY_BYTES} bytes, not {len(key)}")
        known = self._records.find(start.caller, key)
        if start.HasField("resume"):
            return self._take_over(start, emit, known)
        if known and start.recall.reconnected:
            if known.on_replaced:
                known.on_replaced()
            delivered = known.delivered()
            if delivered and (known.finished or delivered.resumable):
                return self._replay(delivered.continuing(start), emit, known)
        return self._record(start, emit, EventLog())

    def _record(self, start: pb.Start, emit: Emit, log: EventLog) -> Handle:
        """`log` has the events that the caller has had already."""
        record = Record(start.caller, start.recall.key, log)
        relay = _Relay(self._records, record, emit, sent=len(log))
        relay.run(self._backend, start)
        self._records.add(record)
        return relay

    def _take_over(self, start: pb.Start, emit: Emit, known: Record | None) -> Handle:
        """A failover cancels no generation, since its own reader may be the one that has gone."""
        log = EventLog.read_from(start.recall)
        start.recall.ClearField("events")
        start.recall.ClearField("event_ends")
        if known:
            log = log or known.log_until(start.resume) or log
            self._records.forget(known)
        return self._record(start, emit, log) if log else self._backend(start, emit)

    def _replay(self, rest: pb.Start, emit: Emit, record: Record) -> Handle:
        """`rest` generates what follows the record. It is admitted before anything is sent."""
        accepted = record.log[0]
        accepted.accepted.worker_id, accepted.accepted.worker_address = self._worker_id, ""
        relay = _Relay(self._records, record, emit, sent=1)
        window, rest.window = rest.window, 0
        if record.finished:
            relay.attach()
            self._records.release(record)
        else:
            relay.run(self._backend, rest)
        relay.replay(accepted, window)
        return relay


class _Relay:
    """Sends what a record holds, as credit allows, and then what a generation adds to it."""

    def __init__(self, records: Records, record: Record, emit: Emit, sent: int) -> None:
        self._records, self._record, self._emit = records, record, emit
        self._generation: Handle | None = None
        self._sent = sent  # of the record's events
        self._replaying = self._was_replayed = self._ended = False
        self._accepted: pb.Event | None = None  # until a replay has sent it
        self._credit = 0  # for the replay. What is left goes to the generation
        self._waiting: list[pb.Event] = []  # the generation's, while the replay lasts

    def attach(self) -> None:
        self._record.on_replaced, self._record.on_forgotten = self._replace, self._lose_record

    def run(self, backend: Backend, start: pb.Start) -> None:
        self._generation = backend(start, self._take)
        self._records.hold(self._record)
        self.attach()

    def replay(self, accepted: pb.Event, window: int) -> None:
        self._replaying = self._was_replayed = True
        self._accepted = accepted
        asyncio.get_running_loop().call_soon(self.grant, window)  # a backend emits only later

    def grant(self, tokens: int) -> None:
        if self._replaying:
            self._credit += tokens
            self._send_remembered()
        elif self._generation:
            self._generation.grant(tokens)

    def update(self, update: pb.Update) -> None:
        if self._generation:
            self._generation.update(update)

    def finish_here(self) -> None:
        if self._generation:
            self._generation.finish_here()

    def cancel(self) -> None:
        self._fail(failures.cancelled())

    def _send_remembered(self) -> None:
        if accepted := self._accepted:
            self._accepted = None
            self._emit(accepted)
        log = self._record.log
        while self._sent < len(log):
            event = log[self._sent]
            if event.HasField("finished"):
                self._end(event)
                return
            if self._credit <= 0:
                return
            self._credit -= credit_cost(event.delta)
            self._sent += 1
            event.recalled = True
            self._emit(event)
        self._replaying = False
        while self._waiting:
            self._take(self._waiting.pop(0))
        if self._credit > 0:
            self.grant(self._credit)

    def _take(self, event: pb.Event) -> None:
        kind = event.WhichOneof("kind")
        if self._ended:
            return
        if kind == "failed":
            self._generation = None
            self._end(event)
        elif kind == "accepted" and self._sent:  # the record has an earlier Accepted
            if not self._was_replayed:
                self._emit(event)
        elif self._replaying:
            self._waiting.append(event)
        else:
            if kind == "updated":  # the same Start no longer gives this answer
                self._records.forget(self._record)
            elif kind != "handoff":
                self._records.append(self._record, event)
            if kind == "finished":
                self._generation = None
                self._end(event)
            else:
                self._emit(event)

    def _replace(self) -> None:
        self._fail(Reason.CANCELLED.error("the stream has been resumed on another connection"))

    def _lose_record(self) -> None:
        if self._replaying:  # the caller's mesh resumes from what has been sent
            self._fail(Reason.WORKER_LOST.error("the worker has forgotten the rest of the answer"))

    def _fail(self, error: TokenloomError) -> None:
        if not self._ended:
            self._end(pb.Event(failed=failures.to_proto(error)))

    def _end(self, last: pb.Event) -> None:
        generation, self._generation = self._generation, None
        self._ended, self._replaying = True, False
        self._record.on_replaced = self._record.on_forgotten = None
        if self._record.log:
            self._records.release(self._record)
        else:
            self._records.forget(self._record)
        if generation:
            generation.cancel()
        self._emit(last)

"""The records, and how long they are kept. They are only a cache: a lost record costs time."""

import asyncio
from collections import Counter
from collections.abc import Callable

from google.protobuf.message import DecodeError

from tokenloom.internal.mesh.delivered import Delivered
from tokenloom.internal.resuming.event_log import EventLog
from tokenloom.v1 import generate_pb2 as pb

MAX_BYTES = 64 * 2**20
KEEP_SECONDS = 600  # after the last generation that wrote to a record, or the last reconnection
_RECORD_BYTES = 1024  # what a record takes, besides its events


class Record:
    """One answer's Accepted, deltas and, if it got so far, Finished."""

    def __init__(self, caller: str, key: bytes, log: EventLog) -> None:
        self.caller, self.key, self.log = caller, key, log
        self.kept = False
        self.counted_bytes = 0
        # None while a generation writes to the record.
        self.expiry: asyncio.TimerHandle | None = None
        # Set by the generation that reads or writes the record.
        self.on_replaced: Callable[[], None] | None = None
        self.on_forgotten: Callable[[], None] | None = None
        self._delivered, self._read_events = Delivered(), 0

    @property
    def finished(self) -> bool:
        return self.log[len(self.log) - 1].HasField("finished")

    def delivered(self) -> Delivered | None:
        """None if the log is empty, or was handed over damaged. Parses each event only once."""
        try:
            while self._read_events < len(self.log):
                self._delivered.add(self.log[self._read_events])
                self._read_events += 1
        except DecodeError:
            return None
        return self._delivered if self._delivered.accepted else None

    def log_until(self, resume: pb.Resume) -> EventLog | None:
        """Cuts the log to the events that `resume` stands for. None if the two do not match."""
        delivered, tokens = self.delivered(), resume.token_ids[:]
        own = delivered.continuing(pb.Start()).resume if delivered else pb.Resume()
        same_prompt = own.HasField("accepted") and resume.HasField("accepted")
        same_prompt &= own.prompt_logprob_count == resume.prompt_logprob_count
        if not same_prompt or own.token_ids[: len(tokens)] != tokens or resume.updates:
            return None
        # A worker sends one delta for each token.
        self.log.cut(len(self.log) - self.finished - (len(own.token_ids) - len(tokens)))
        return self.log


class Records:
    """When the records take too much memory, the caller with the most bytes loses its oldest."""

    def __init__(self, max_bytes: int = MAX_BYTES, keep_seconds: float = KEEP_SECONDS) -> None:
        self._max_bytes, self._keep_seconds = max_bytes, keep_seconds
        self._by_caller: dict[str, dict[bytes, Record]] = {}  # oldest first
        self._caller_bytes: Counter[str] = Counter()
        self._bytes = 0

    def find(self, caller: str, key: bytes) -> Record | None:
        return self._by_caller.get(caller, {}).get(key)

    def add(self, record: Record) -> None:
        if earlier := self.find(record.caller, record.key):
            self.forget(earlier)
        self._by_caller.setdefault(record.caller, {})[record.key] = record
        record.kept = True
        self._count(record)

    def append(self, record: Record, event: pb.Event) -> None:
        if record.kept:
            record.log.append(event)
            self._count(record)

    def hold(self, record: Record) -> None:
        """Keeps the record from expiring, until `release`."""
        if record.expiry:
            record.expiry.cancel()
            record.expiry = None

    def release(self, record: Record) -> None:
        if record.kept:
            self.hold(record)
            own = self._by_caller[record.caller]
            own[record.key] = own.pop(record.key)
            loop = asyncio.get_running_loop()
            record.expiry = loop.call_later(self._keep_seconds, self.forget, record)

    def forget(self, record: Record) -> None:
        if not record.kept:
            return
        record.kept = False
        self.hold(record)
        self._bytes -= record.counted_bytes
        self._caller_bytes[record.caller] -= record.counted_bytes
        del self._by_caller[record.caller][record.key]
        if not self._by_caller[record.caller]:
            del self._by_caller[record.caller], self._caller_bytes[record.caller]
        if record.on_forgotten:
            record.on_forgotten()
        record.log = EventLog()  # its generation may go on for long

    def _count(self, record: Record) -> None:
        growth = _RECORD_BYTES + record.log.size_bytes - record.counted_bytes
        record.counted_bytes += growth
        self._caller_bytes[record.caller] += growth
        self._bytes += growth
        while self._bytes > self._max_bytes:
            own = self._by_caller[self._caller_bytes.most_common(1)[0][0]].values()
            self.forget(next((each for each in own if each.expiry), next(iter(own))))

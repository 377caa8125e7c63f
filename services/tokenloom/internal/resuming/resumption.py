"""One resumable reply, as one connection reads it.

To resume is to make the whole reply again, from a worker's memory or from the seed, and to skip
the events that were delivered. A checksum shows that the skipped part is what the caller has.
"""

import hashlib
import secrets
import time
from array import array
from collections.abc import Sequence

from tokenloom._errors import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.resuming.event_ids import EventIds, Head, Place
from tokenloom.internal.resuming.hints import hint_for
from tokenloom.v1 import generate_pb2 as pb

_SEED_BITS = 53  # survives a JavaScript client


class Resumption:
    def __init__(
        self,
        secret: str,
        request: bytes,
        caller: str,
        field: str,
        last_event_id: str | None,
        reply: tuple[bytes, int] | None = None,
    ) -> None:
        """Raises if `last_event_id` is not for this request and caller. Errors call it `field`.

        `reply` is the key and the time of a new reply, if they are chosen already.
        """
        self._ids, self._field = EventIds(secret), field
        self._last: Place | None = None
        self._request = hashlib.sha256(request).digest()
        key, created_at = reply or (secrets.token_bytes(16), int(time.time()))
        if last_event_id:
            self.head, self._last = self._read(str(last_event_id).strip(), caller)
        else:
            self.head = self._head(key, created_at, caller)
        self.delivered = self._last.events if self._last else 0  # before this connection
        self.deltas = 0  # read by this connection, the skipped ones too
        self.failure: TokenloomError | None = None  # later events are no part of the answer
        self._checksum = hashlib.blake2b(digest_size=8)
        self._hints: list[int] = []  # of each choice
        self._written_hints: list[int] = []

    def mark(self, start: pb.Start, input_index: int, index: int) -> None:
        """Makes the reply's generation number `index` one that can be made again."""
        if not start.spec.parameters.HasField("seed"):
            drawn = int.from_bytes(self._derived(b"seed", input_index))
            start.spec.parameters.seed = drawn % 2**_SEED_BITS
        start.recall.key = self._derived(b"recall", index)
        if self._last:
            start.recall.reconnected = True
            start.recall.worker_hint = self._last.hints[index % len(self._last.hints)]

    def open(self, accepted: Sequence[pb.Accepted]) -> None:
        """Takes every generation's, in order, before any delta is read."""
        for each in accepted:
            self._checksum.update(each.model_fingerprint.encode())
            self._checksum.update(array("i", each.prompt_token_ids[:]))
            self._hints.append(hint_for(each.worker_id, each))
        self._shorten_hints()

    def note_move(self, index: int, worker_id: str, accepted: pb.Accepted) -> None:
        self._hints[index] = hint_for(worker_id, accepted)
        self._shorten_hints()

    def note_delta(self, delta: pb.Delta) -> None:
        """Logprobs are left out: some backends give the same tokens, but not the same bits."""
        self.deltas += 1
        said = f"{delta.token_ids[:]}{delta.text}\0{delta.reasoning}\0"
        for call in delta.tool_calls or ():  # walking even an empty field costs an IndexError
            said += f"{call.id}\0{call.name}\0{call.arguments}\0"
        self._checksum.update(said.encode())

    def event_id(self, events: int) -> bytes:
        """Of the event that has just been made, which is number `events`."""
        place = Place(events, self._checksum.digest(), self._written_hints)
        return self._ids.write(self.head, place)

    def verify(self, events: int) -> None:
        """Raises unless the `events` that were skipped are those that were delivered."""
        if self.failure:
            raise self.failure
        if self._last and (events, self._checksum.digest()) != self._last[:2]:
            message = (
                f"the answer up to this {self._field} cannot be made again: no worker remembers "
                "it, and the model now gives another. Send the request anew, without the id"
            )
            raise Reason.NOT_REPRODUCIBLE.error(message, self._field)

    def _read(self, text: str, caller: str) -> tuple[Head, Place]:
        field = self._field
        if not (found := self._ids.read(text)):
            message = f"{field} is not the id of an event from this service, or it has been altered"
            raise Reason.INVALID_EVENT_ID.error(message, field)
        given = found[0]
        expected = self._head(given.reply_key, given.created_at, caller)
        if given.caller != expected.caller:
            message = f"{field} is from a stream of another API key"
            raise Reason.CALLER_CHANGED.error(message, field)
        if given.request != expected.request:
            message = f"{field} is from a stream of another request: send the first one unchanged"
            raise Reason.REQUEST_CHANGED.error(message, field)
        return found

    def _head(self, key: bytes, created_at: int, caller: str) -> Head:
        """The hashes are salted, so that ids do not show which replies have a caller in common."""
        request = hashlib.blake2b(self._request, digest_size=6, salt=key)
        named = hashlib.blake2b(caller.encode(), digest_size=4, salt=key)
        return Head(key, created_at, request.digest(), named.digest())

    def _derived(self, purpose: bytes, index: int) -> bytes:
        """The reply's key is public, but the request is not."""
        data = b"%b %d %b" % (purpose, index, self._request)
        return hashlib.blake2b(data, digest_size=16, salt=self.head.reply_key).digest()

    def _shorten_hints(self) -> None:
        self._written_hints = self._hints if len(set(self._hints)) > 1 else self._hints[:1]

"""The inbox of a generation in a resumable reply."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from tokenloom._errors import TokenloomError
from tokenloom.internal.mesh.inbox import Inbox
from tokenloom.internal.mesh.source import Source
from tokenloom.internal.reasons import Reason
from tokenloom.internal.resuming.resumption import Resumption
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1 import generate_pb2 as pb

_PROMPT_LOGPROBS_PER_DELTA = 64
_MAX_ADVANCE = 2**15


class Part(NamedTuple):
    """Which of a reply's generations this is."""

    resumption: Resumption
    input_index: int = 0
    number: int = 0
    total: int = 1


class CheckedInbox(Inbox):
    """Gives deltas that are the same on every run, and enters each in the reply's checksum."""

    def __init__(self, mesh: Source, start: pb.Start, wake: Callable[[], None], part: Part) -> None:
        self._resumption, self._number = part.resumption, part.number
        self._scores: list[pb.Logprob] = []  # of the prompt, received and not yet given
        self._given_scores = 0
        part.resumption.mark(start, part.input_index, part.number)
        advance = min(part.resumption.delivered // part.total, _MAX_ADVANCE)
        super().__init__(mesh, start, wake, advance)

    def take(self) -> pb.Event | None:
        while not (self._scores and (event := self._next_scores())):
            try:
                event = super().take()
            except TokenloomError as error:
                self._resumption.failure = error
                raise
            if event is None:
                return None
            if event.moves:
                self._resumption.note_move(self._number, event.moves[-1].worker_id, self.accepted)
            if not event.delta.prompt_logprobs:
                break
            self._scores += event.delta.prompt_logprobs
        assert event
        if event.HasField("delta"):
            self._resumption.note_delta(event.delta)
        return event

    def update(self, update: pb.Update) -> Future[int]:
        problem = "is not supported with resumable, since the answer could not be made again"
        raise invalid("update", problem, Reason.UNSUPPORTED_PARAMETER)

    def _next_scores(self) -> pb.Event | None:
        """A worker sends a delta for each chunk of its prefill, and load decides their sizes."""
        left = len(self.accepted.prompt_token_ids) - self._given_scores
        if len(self._scores) < (count := min(left, _PROMPT_LOGPROBS_PER_DELTA)):
            return None
        event = pb.Event(delta=pb.Delta(prompt_logprobs=self._scores[:count]))
        del self._scores[:count]
        self._given_scores += count
        return event

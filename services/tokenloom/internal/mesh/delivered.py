"""Turns the events that were delivered of a generation into the Resume that continues it."""

from tokenloom.internal.mesh.text_history import TextHistory
from tokenloom.v1 import generate_pb2 as pb


class Delivered:
    def __init__(self) -> None:
        self.accepted: pb.Accepted | None = None
        self._resume = pb.Resume()
        self._text: TextHistory | None = None

    @property
    def resumable(self) -> bool:
        return not self._text or self._text.continuable

    def add(self, event: pb.Event) -> None:
        if event.HasField("accepted"):
            self.accepted = self._resume.accepted
            self.accepted.CopyFrom(event.accepted)
        elif event.delta.token_ids or event.delta.prompt_logprobs:
            self._resume.token_ids.extend(event.delta.token_ids)
            self._resume.prompt_logprob_count += len(event.delta.prompt_logprobs)
        elif event.HasField("delta"):
            if not self._text:
                fingerprint = self._resume.accepted.model_fingerprint
                self._text = TextHistory(pb.DeliveredText(model_fingerprint=fingerprint))
            self._text.add(event)

    def continuing(self, start: pb.Start) -> pb.Start:
        """A copy of `start` that goes on after these events."""
        following = pb.Start()
        following.CopyFrom(start)
        if self._text:
            following.resume.CopyFrom(self._text.resume())
        elif self._resume.accepted.prompt_token_ids:
            following.resume.CopyFrom(self._resume)
        return following

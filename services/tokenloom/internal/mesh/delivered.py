"""What has been delivered of a generation, kept as the Resume that continues it."""

from io import StringIO

from tokenloom.v1 import generate_pb2 as pb


class DeliveredText:
    """An answer that comes without token ids, as some outside engines give it."""

    def __init__(self, earlier: pb.DeliveredText) -> None:
        self.model_fingerprint = earlier.model_fingerprint
        self.usage = earlier.usage
        self.continuable = True  # the worker decides, with each delta
        self._text, self._reasoning = StringIO(), StringIO()
        self._text.write(earlier.text)
        self._reasoning.write(earlier.reasoning)

    def add(self, event: pb.Event) -> None:
        self._text.write(event.delta.text)
        self._reasoning.write(event.delta.reasoning)
        self.continuable, self.usage = event.HasField("usage_so_far"), event.usage_so_far

    def resume(self) -> pb.Resume:
        delivered = pb.DeliveredText(
            model_fingerprint=self.model_fingerprint,
            text=self._text.getvalue(),
            reasoning=self._reasoning.getvalue(),
            usage=self.usage,
        )
        return pb.Resume(delivered=delivered)


class Delivered:
    def __init__(self, earlier: pb.Resume | None = None) -> None:
        """`earlier` is what was delivered before the first event that is added here."""
        self.history = pb.Resume()
        if earlier:
            self.history.CopyFrom(earlier)
        self._token_ids = self.history.token_ids
        # Stands in for `history` from the first delta that has no token ids.
        from_text = self.history.HasField("delivered")
        self.text = DeliveredText(self.history.delivered) if from_text else None
        self.model_fingerprint = ""  # of the last worker that accepted the generation

    @property
    def accepted(self) -> pb.Accepted | None:
        return self.history.accepted if self.history.HasField("accepted") else None

    @property
    def resumable(self) -> bool:
        """Whether another worker can go on without repeating or changing what was delivered."""
        return not self.text or self.text.continuable

    @property
    def tokens(self) -> int:
        return self.text.usage.completion_tokens if self.text else len(self._token_ids)

    def add(self, event: pb.Event) -> None:
        if event.HasField("delta"):
            self.add_delta(event)
        elif event.HasField("accepted"):
            self.history.accepted.CopyFrom(event.accepted)
            self.model_fingerprint = event.accepted.model_fingerprint

    def add_delta(self, event: pb.Event) -> None:
        delta = event.delta
        if token_ids := delta.token_ids[:]:  # a list is quicker to walk than the field
            self._token_ids.extend(token_ids)
        elif delta.prompt_logprobs:
            self.history.prompt_logprob_count += len(delta.prompt_logprobs)
        else:
            if not self.text:
                empty = pb.DeliveredText(model_fingerprint=self.model_fingerprint)
                self.text = DeliveredText(empty)
            self.text.add(event)

    def continuing(self, start: pb.Start) -> pb.Start:
        """A copy of `start` that goes on after what was delivered."""
        following = pb.Start()
        following.CopyFrom(start)
        if self.text:
            following.resume.CopyFrom(self.text.resume())
        elif self.history.accepted.prompt_token_ids:
            following.resume.CopyFrom(self.history)
        return following

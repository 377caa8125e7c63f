"""Charges one generation to its key's name."""

from collections.abc import Callable

from tokenloom.internal.images import count_images, image_bytes
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.routes import Route
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_gateway.keys.key import Key
from tokenloom_gateway.keys.usage import Usage

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1024


def _estimated_tokens(request: pb.Start | pb.GenerationSpec, chat: pb.Chat) -> int:
    text_bytes = request.ByteSize() - image_bytes(chat)
    return text_bytes // _BYTES_PER_TOKEN + count_images(chat) * _TOKENS_PER_IMAGE


class Meter:
    """Holds a place until `ended`. Called with the mesh's lock held.

    Its observer adds each token to `usage.generated_tokens` itself, to save a call.
    """

    def __init__(
        self, start: pb.Start, key: Key, usage: Usage, not_found: Callable[[str], str]
    ) -> None:
        self.usage = usage
        self._start = start
        self._key = key
        self._not_found = not_found  # the message for an unknown model, as the key may see it
        self._prompt_tokens = self._estimate = 0
        usage.in_flight += 1

    def placed(self, route: Route, start: pb.Start) -> None:
        # An upstream server has no priorities, and its worker refuses any.
        if not route.resumes and start.spec.priority == self._key.min_priority > 0:
            start.spec.priority = 0

    def accepted(self, accepted: pb.Accepted) -> None:
        """By the first worker only, so a failover costs nothing."""
        self.usage.settle()  # the time spent waiting must not pay for the prompt
        # A caller can write any Resume, so all that it makes a worker read is a prompt.
        self._prompt_tokens = len(accepted.prompt_token_ids) + len(self._start.resume.token_ids)
        if self._start.resume.HasField("delivered"):  # the final counts build on the caller's own
            self._prompt_tokens = _estimated_tokens(self._start, self._start.spec.chat)
        if not self._prompt_tokens:  # an upstream counts at the end, which a caller can cut off
            self._estimate = _estimated_tokens(self._start.spec, self._start.spec.chat)
        self.usage.prompt_tokens += self._prompt_tokens
        self.usage.adjustment += self._estimate

    def ended(self, last: pb.Event, tokens_seen: int) -> None:
        usage, told, failed = self.usage, last.finished.usage, last.failed
        usage.in_flight -= 1
        if told.prompt_tokens and not self._prompt_tokens:
            usage.prompt_tokens += told.prompt_tokens
            usage.generated_tokens += max(0, told.completion_tokens - tokens_seen)
            usage.adjustment -= self._estimate
        elif not tokens_seen and (failed.retryable or failed.code == pb.CODE_INVALID_ARGUMENT):
            usage.adjustment -= self._prompt_tokens + self._estimate  # turned away after all
        usage.settle()
        if failed.reason == Reason.MODEL_NOT_FOUND and self._key.models:
            failed.message = self._not_found(self._start.spec.model)

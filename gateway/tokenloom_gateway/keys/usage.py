"""What one key name has used in this process, and whether its limits let it start more."""

import math
import threading
import time
from collections.abc import Callable

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom_gateway.keys.key import Key

RATE_LIMIT_HEADERS = tuple(
    f"x-ratelimit-{fact}-{unit}"
    for unit in ("requests", "tokens")
    for fact in ("limit", "remaining", "reset")
)
_PLACE_WAIT_SECONDS = 1  # nobody knows when a generation will end


class Usage:
    """The counts are plain numbers, which change only under the mesh's lock.

    `tokens_per_minute` is a token bucket that may be overdrawn, so no started stream is cut.
    """

    def __init__(self, key: Key, clock: Callable[[], float] = time.monotonic) -> None:
        self.in_flight = 0
        self.prompt_tokens = self.generated_tokens = 0
        self.adjustment = 0  # estimates less refunds, which the bucket counts and metrics do not
        self._key = key
        self._clock = clock
        self._lock = threading.Lock()
        self._drawn = 0.0  # how far the bucket is from full
        self._settled_tokens, self._settled_at = 0, clock()

    def set_limits(self, key: Key) -> None:
        self.settle()
        self._key = key

    def settle(self) -> float:
        """Draws the tokens used since the last call, and refills. Returns the bucket's deficit."""
        with self._lock:
            now, limit = self._clock(), self._key.tokens_per_minute
            tokens = self.prompt_tokens + self.generated_tokens + self.adjustment
            refill = limit * (now - self._settled_at) / 60 if limit else math.inf
            self._drawn = max(0, self._drawn + tokens - self._settled_tokens - refill)
            self._settled_tokens, self._settled_at = tokens, now
            return self._drawn

    def check(self, resumed: bool = False) -> None:
        """Raises RESOURCE_EXHAUSTED unless there is a token in the bucket and a free slot.

        A stream that lost its gateway must finish, but anyone can claim to be resuming. So, as on a
        worker, a resume may go up to twice a limit.
        """
        times = 2 if resumed else 1
        drawn, limit, places = self.settle(), self._key.tokens_per_minute, self._key.max_concurrent
        if limit and (lacking := drawn + 1 - times * limit) > 0:
            seconds = math.ceil(lacking * 60 / limit)
            raise self._refusal(Reason.RATE_LIMIT_EXCEEDED, f"{limit} tokens per minute", seconds)
        if places and self.in_flight >= times * places:
            what = f"{places} at a time (max_concurrent)"
            raise self._refusal(Reason.CONCURRENCY_LIMIT_EXCEEDED, what, _PLACE_WAIT_SECONDS)

    def headers(self) -> dict[str, str]:
        """OpenAI's, for the limits that are set."""
        facts: dict[str, object] = {}
        if places := self._key.max_concurrent:
            facts["limit-requests"] = places
            facts["remaining-requests"] = max(0, places - self.in_flight)
            facts["reset-requests"] = _duration(_PLACE_WAIT_SECONDS if self.in_flight else 0)
        if limit := self._key.tokens_per_minute:
            drawn = self.settle()
            facts["limit-tokens"] = limit
            facts["remaining-tokens"] = max(0, math.floor(limit - drawn))
            facts["reset-tokens"] = _duration(math.ceil(drawn * 60 / limit))
        return {f"x-ratelimit-{name}": str(value) for name, value in facts.items()}

    def _refusal(self, reason: Reason, limit: str, seconds: int) -> TokenloomError:
        message = f"the key {self._key.name!r} is at its limit of {limit}. Try again in {seconds}s"
        metadata = {"retry-after": str(seconds)} | self.headers()
        return reason.error(message, metadata=metadata)


def _duration(seconds: int) -> str:
    """As OpenAI writes it: 1s, or 6m0s."""
    minutes, seconds = divmod(seconds, 60)
    return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"

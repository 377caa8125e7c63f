"""Usage by a key's name. Only the keys file can add a value to that label."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge

from tokenloom.internal.reasons import Reason
from tokenloom_gateway.keys.usage import Usage

KEY_NAME = "key_name"  # as a label, a log line's field and a span's attribute

_LIMIT_REFUSALS = (Reason.RATE_LIMIT_EXCEEDED, Reason.CONCURRENCY_LIMIT_EXCEEDED)


class KeyMetrics:
    """Its methods run on the event loop."""

    def __init__(self, registry: CollectorRegistry, usage: Mapping[str, Usage]) -> None:
        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"tokenloom_key_{name}", help, (KEY_NAME, *labels), registry=registry)

        self._usage = usage
        self._requests = counter("requests", "Refused ones too.")
        self._refusals = counter("refusals", "Requests answered with an error.", "reason")
        self._prompt_tokens = counter("prompt_tokens", "In generations, embeddings and scores.")
        self._generated_tokens = counter("generated_tokens", "Received from workers.")
        self._in_flight = Gauge(
            "tokenloom_key_in_flight",
            "What max_concurrent counts.",
            [KEY_NAME],
            registry=registry,
            multiprocess_mode="livesum",
        )
        self._published: dict[str, tuple[int, int, int]] = {}

    def count(self, name: str, refusal: str, is_request: bool = True) -> None:
        """`name` is "" for a caller that has none, which is not counted."""
        if not name:
            return
        self.publish(name)
        if is_request:
            self._requests.labels(name).inc()
        if refusal:
            self._refusals.labels(name, refusal).inc()

    def publish_all(self) -> None:
        for name in self._usage:
            self.publish(name)

    def publish(self, name: str) -> None:
        usage, before = self._usage[name], self._published.get(name)
        now = usage.prompt_tokens, usage.generated_tokens, usage.in_flight
        if now == before:
            return
        if before is None:  # a rate needs the 0 before the first of each
            before = 0, 0, 0
            self._requests.labels(name)
            for reason in _LIMIT_REFUSALS:
                self._refusals.labels(name, reason)
        self._prompt_tokens.labels(name).inc(now[0] - before[0])
        self._generated_tokens.labels(name).inc(now[1] - before[1])
        self._in_flight.labels(name).set(now[2])
        self._published[name] = now


def named(key_name: str, prefix: str = "") -> dict[str, str]:
    """The fact to add to a log line or a span, if there is one."""
    return {prefix + KEY_NAME: key_name} if key_name else {}

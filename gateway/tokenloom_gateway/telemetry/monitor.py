"""The gateway's metrics. No label's value comes from a caller."""

import asyncio
from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Histogram

from tokenloom.internal.reasons import Reason
from tokenloom_gateway.keys.callers import current_key_name
from tokenloom_gateway.keys.usage import Usage
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.telemetry.keys import KeyMetrics, named
from tokenloom_service.telemetry.metrics import WAIT_SECONDS, Tally
from tokenloom_service.telemetry.monitor import Monitor

_GAP_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 1, 5, 30),
)
_PUBLISH_SECONDS = 1
# Exported as 0 from the start, or Prometheus's rate() would miss the first refusal.
_USUAL_REFUSALS = (
    Reason.OVERLOADED,
    Reason.NO_WORKERS,
    Reason.MODEL_NOT_FOUND,
    Reason.INVALID_API_KEY,
)


class GatewayMonitor(Monitor):
    def __init__(self, settings: GatewaySettings, usage: Mapping[str, Usage] | None = None) -> None:
        super().__init__(settings, "gateway")

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"tokenloom_{name}", help, labels, registry=self.metrics.own)

        def histogram(name: str, help: str, buckets: Any) -> Histogram:
            name = f"tokenloom_{name}"
            return Histogram(name, help, ["model"], registry=self.metrics.own, buckets=buckets)

        self.http_requests = counter("http_requests", "By reply.", "method", "route", "status")
        self.generations = counter("generations", "Accepted and ended.", "model", "outcome")
        self.failovers = counter("failovers", "Moves to another worker.", "model", "cause")
        self.prompt_tokens = counter("prompt_tokens", "In accepted generations.", "model")
        self.generated_tokens = counter("generated_tokens", "Received from workers.", "model")
        self.first_token = histogram(
            "time_to_first_token_seconds", "From a generation's start.", WAIT_SECONDS
        )
        self.gap = histogram("token_gap_seconds", "Between a generation's tokens.", _GAP_SECONDS)
        self._refusals = counter("refusals", "Requests answered with an error.", "reason")
        for reason in _USUAL_REFUSALS:
            self._refusals.labels(reason)
        self.keys = KeyMetrics(self.metrics.own, {} if usage is None else usage)
        self._models: dict[str, ModelCounts] = {}

    def count_refusal(self, reason: str) -> None:
        self._refusals.labels(reason).inc()

    def count_call(self, refusal: str) -> dict[str, str]:
        self.keys.count(name := current_key_name(), refusal)
        return named(name)

    def counts_for(self, model: str) -> "ModelCounts":
        """`model` must be a name that a worker gave, never a caller's text."""
        if model not in self._models:
            self._models[model] = ModelCounts(self, model)
        return self._models[model]

    def keep_publishing(self) -> None:
        for counts in list(self._models.values()):
            counts.publish()
        self.keys.publish_all()
        asyncio.get_running_loop().call_later(_PUBLISH_SECONDS, self.keep_publishing)


class ModelCounts:
    """Plain numbers, which grow under the mesh's lock and are published from the event loop."""

    def __init__(self, monitor: GatewayMonitor, model: str) -> None:
        self.model = model
        self.prompt_tokens = self.generated_tokens = 0
        self.first_token = Tally(monitor.first_token.labels(model), WAIT_SECONDS)
        self.gaps = Tally(monitor.gap.labels(model), _GAP_SECONDS)
        self.failovers = {c: monitor.failovers.labels(model, c) for c in ("lost", "handoff")}
        self._counters = monitor.prompt_tokens.labels(model), monitor.generated_tokens.labels(model)
        self._published = (0, 0)

    def publish(self) -> None:
        totals = self.prompt_tokens, self.generated_tokens
        for counter, total, published in zip(self._counters, totals, self._published, strict=True):
            counter.inc(total - published)
        self._published = totals
        self.first_token.publish()
        self.gaps.publish()

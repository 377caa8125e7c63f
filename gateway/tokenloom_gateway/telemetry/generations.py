"""Follows one generation from worker to worker, whether it came over HTTP or gRPC."""

import logging
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from tokenloom.internal.mesh.loop_calls import LoopCalls
from tokenloom.internal.routing.routes import Route
from tokenloom.internal.rpc.request_ids import Origin, usable_trace_context
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_gateway.keys.callers import current_key_name
from tokenloom_gateway.keys.meter import Meter
from tokenloom_gateway.telemetry.keys import named
from tokenloom_gateway.telemetry.monitor import GatewayMonitor, ModelCounts
from tokenloom_service.telemetry import gen_ai
from tokenloom_service.telemetry.logs import log_request
from tokenloom_service.telemetry.monitor import error_of, outcome_of, tokens_in

if TYPE_CHECKING:
    from tokenloom_service.telemetry.traces import Span


class GenerationObserver:
    """A CallObserver. Work that can wait, such as logging, is left to the event loop."""

    def __init__(
        self, monitor: GatewayMonitor, loop: LoopCalls, start: pb.Start, meter: Meter | None
    ) -> None:
        http = Origin.current()
        self._over_http = http is not None  # then the HTTP layer logs it and counts a refusal
        self._origin = http or Origin(start.request_id, usable_trace_context(start.trace_context))
        self._span: Span | None = None
        self._attempt: Span | None = None
        if monitor.traces:
            kind = "INTERNAL" if http else "SERVER"
            self._span = monitor.traces.start("generation", self._origin, kind)
            self._span.describe(gen_ai.of_request(start))
            self._origin = self._span.origin
        self._asked_for = start.spec.model
        self._monitor = monitor
        self._loop = loop
        self._meter = meter
        self._key_name = current_key_name()
        self._counts: ModelCounts | None = None  # known once it is accepted
        self._began = self._last_token_at = monotonic()
        self._prompt_tokens = self._tokens = self._failovers = 0
        self._worker = self._address = ""
        self._accepted_here = False
        self._failover_cause = ""  # until the next worker accepts

    def placed(self, route: Route, start: pb.Start) -> None:
        self._worker, self._address, self._accepted_here = route.worker.id, route.address, False
        if self._monitor.traces:
            self._attempt = self._monitor.traces.start("attempt", self._origin, "CLIENT")
        origin = self._attempt.origin if self._attempt else self._origin
        start.trace_context.clear()
        start.trace_context.update(origin.trace_context)
        if self._meter:
            self._meter.placed(route, start)

    def took(self, event: pb.Event, kind: str) -> None:
        if kind == "delta":
            if (counts := self._counts) and (tokens := tokens_in(event.delta)):
                now = monotonic()
                (counts.gaps if self._tokens else counts.first_token).add(now - self._last_token_at)
                counts.generated_tokens += tokens
                if self._span and not self._tokens:
                    self._span.describe({"gen_ai.response.time_to_first_chunk": now - self._began})
                if self._meter:
                    self._meter.usage.generated_tokens += tokens
                self._tokens += tokens
                self._last_token_at = now
        elif kind == "accepted":
            self._accepted_here = True
            if not self._counts:
                self._counts = self._monitor.counts_for(event.accepted.model)
                self._prompt_tokens = len(event.accepted.prompt_token_ids)
                self._counts.prompt_tokens += self._prompt_tokens
                if self._span:
                    self._span.describe(gen_ai.of_models(self._asked_for, event.accepted.model))
                if self._meter:
                    self._meter.accepted(event.accepted)
            if self._failover_cause:
                self._counts.failovers[self._failover_cause].inc()
                self._failovers, self._failover_cause = self._failovers + 1, ""

    def displaced(self, reason: str, crashed: bool) -> None:
        handoff = reason == "handoff"
        self._end_attempt(reason, error="" if handoff else reason)
        if self._accepted_here or crashed:
            self._failover_cause = self._failover_cause or ("handoff" if handoff else "lost")
            facts = {"worker": self._worker, "reason": reason, "generated_tokens": self._tokens}
            facts |= named(self._key_name)
            level = logging.INFO if handoff else logging.WARNING
            self._loop.add(partial(log_request, self._origin, "left its worker", facts, level))

    def ended(self, last: pb.Event) -> None:
        if self._meter:
            self._meter.ended(last, self._tokens)
        if self._span:
            self._span.describe(gen_ai.of_end(last))
        if self._counts and not self._prompt_tokens:  # an outside engine counts at the end
            usage = last.finished.usage
            self._counts.prompt_tokens += usage.prompt_tokens
            self._counts.generated_tokens += max(0, usage.completion_tokens - self._tokens)
            self._tokens = usage.completion_tokens or self._tokens
        self._loop.add(partial(self._report, outcome_of(last), error_of(last)))

    def _report(self, outcome: str, error: str) -> None:
        if counts := self._counts:
            counts.publish()
            self._monitor.generations.labels(counts.model, outcome).inc()
        elif error and not self._over_http:
            self._monitor.count_refusal(error)
        refusal = "" if counts or self._over_http else error
        self._monitor.keys.count(self._key_name, refusal, is_request=not self._over_http)
        facts: dict[str, str | int] = {"outcome": outcome, **named(self._key_name)}
        if counts:
            facts |= {"model": counts.model, "worker": self._worker}
        facts |= {"generated_tokens": self._tokens, "failovers": self._failovers}
        if not self._over_http or (counts and error):  # a broken stream's status was 200
            seconds = round(monotonic() - self._began, 4)
            level = logging.WARNING if counts and error else logging.INFO
            log_request(self._origin, "ended", facts | {"seconds": seconds}, level)
        self._end_attempt(outcome, error)
        if self._span:
            self._span.end({f"tokenloom.{key}": value for key, value in facts.items()}, error)

    def _end_attempt(self, outcome: str, error: str) -> None:
        if self._attempt:
            where = {"tokenloom.worker": self._worker, "tokenloom.worker_address": self._address}
            self._attempt.end(where | {"tokenloom.outcome": outcome}, error)
            self._attempt = None

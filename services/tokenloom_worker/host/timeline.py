"""When a generation passed each stage on this worker, for metrics, its log line and its spans."""

import time
from itertools import pairwise

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.request_ids import Origin, usable_request_id, usable_trace_context
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_service.rpc.session import Emit
from tokenloom_service.telemetry.logs import log_request
from tokenloom_service.telemetry.monitor import error_of, outcome_of, tokens_in
from tokenloom_worker.host.monitor import WorkerMonitor


class Timeline:
    """Stands between a generation and its caller, and sees every event."""

    def __init__(self, monitor: WorkerMonitor, worker_id: str, start: pb.Start, emit: Emit) -> None:
        start.request_id = usable_request_id(start.request_id)
        self._origin = Origin(start.request_id, usable_trace_context(start.trace_context))
        self._monitor = monitor
        self.worker_id = worker_id
        self._emit = emit
        self._resumed_tokens = len(start.resume.token_ids)
        self._stages = {"prepare": time.monotonic()}  # when each stage began
        self.accepted = self._offered = False
        self.begun = False  # the generation has been in the batch, or has been updated
        self._prompt_tokens = self._cached_tokens = self._tokens = 0

    @property
    def answer_tokens(self) -> int:
        return self._resumed_tokens + self._tokens

    def queued(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._stages["queue"] = time.monotonic()

    def scheduled(self, cached_tokens: int, at: float) -> None:
        """`at` is when the generation's first step began, by time.monotonic."""
        self._stages["prefill"] = at
        self.begun, self._cached_tokens = True, cached_tokens
        self._monitor.queue.observe(at - self._stages["queue"])
        self._monitor.looked_up.inc(self._prompt_tokens + self._resumed_tokens)
        self._monitor.found.inc(cached_tokens)

    def emit(self, event: pb.Event) -> None:
        self._emit(event)
        kind = event.WhichOneof("kind")
        if kind == "delta":
            if count := tokens_in(event.delta):
                if not self._tokens:
                    self._stages["decode"] = now = time.monotonic()
                    self._monitor.prefill.observe(now - self._stages.get("prefill", now))
                self._tokens, self._offered = self._tokens + count, False
        elif kind == "accepted":
            self.accepted = True
        elif kind == "updated":
            self.begun = True
        elif kind == "handoff":
            self._offered = True
        elif kind in ("finished", "failed"):
            self.end(event)

    def end(self, last: pb.Event) -> None:
        outcome, error = outcome_of(last), error_of(last)
        if not self._prompt_tokens and last.finished.HasField("usage"):
            self._take_late_counts(last.finished.usage)
        if outcome == "cancelled" and self._offered:
            outcome = "handoff"
        if error and (not self.accepted or error == Reason.OVERLOADED):
            self._monitor.count_refusal(error)
        marks = [*self._stages.copy().items(), ("", time.monotonic())]
        stages = [(name, began, ended) for (name, began), (_, ended) in pairwise(marks)]
        facts: dict[str, str | int] = {
            "outcome": outcome,
            "model": self._monitor.model,
            "worker": self.worker_id,
            "prompt_tokens": self._prompt_tokens,
            "cached_tokens": self._cached_tokens,
            "resumed_tokens": self._resumed_tokens,
            "generated_tokens": self._tokens,
        }
        origin = self._origin
        if traces := self._monitor.traces:
            span = traces.start("worker generation", origin, "SERVER", at=marks[0][1])
            for name, began, ended in stages:
                traces.start(name, span.origin, at=began).end({}, at=ended)
            span.end({f"tokenloom.{key}": value for key, value in facts.items()}, error)
            origin = span.origin
        seconds = {f"{name}_seconds": round(ended - began, 4) for name, began, ended in stages}
        log_request(origin, "ended", facts | seconds)

    def _take_late_counts(self, usage: pb.Usage) -> None:
        """An outside engine tells its token counts only at the end."""
        self._prompt_tokens, self._cached_tokens = usage.prompt_tokens, usage.cached_tokens
        self._tokens = usage.completion_tokens
        self._monitor.looked_up.inc(usage.prompt_tokens)
        self._monitor.found.inc(usage.cached_tokens)

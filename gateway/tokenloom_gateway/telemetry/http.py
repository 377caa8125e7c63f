"""Counts, logs and traces HTTP requests."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom.internal.rpc.request_ids import Origin
from tokenloom_gateway.request_state import state_of
from tokenloom_gateway.telemetry.keys import named
from tokenloom_gateway.telemetry.monitor import GatewayMonitor
from tokenloom_service.telemetry.logs import log_request

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})


@dataclass
class Observation:
    """Middleware that wraps neither `send` nor `receive`, so it adds no cost to a token.

    It gives the request its id. The inner layers leave the outcome in the request's state.
    """

    app: ASGIApp
    monitor: GatewayMonitor
    paths: Collection[str]  # those of the routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, origin = time.monotonic(), Origin.of(Headers(scope=scope))
        method = scope["method"] if scope["method"] in _METHODS else "other"
        polled = method in ("GET", "HEAD")  # probes and scrapes would drown the rest
        span = None
        if self.monitor.traces and not polled:
            span = self.monitor.traces.start(method, origin, "SERVER")
            origin = span.origin
        state = state_of(scope)
        state.request_id = origin.request_id
        try:
            with origin.as_current():
                await self.app(scope, receive, send)
        finally:
            route, status, refusal = self._route(scope), state.status, state.refusal
            self.monitor.http_requests.labels(method, route, status).inc()
            if refusal:
                self.monitor.count_refusal(refusal)
            if refusal or not polled:
                self.monitor.keys.count(state.key_name, refusal)
                facts: dict[str, object] = {
                    "status": status,
                    "seconds": round(time.monotonic() - began, 4),
                }
                facts |= named(state.key_name)
                log_request(
                    origin, f"{method} {route}", facts | ({"reason": refusal} if refusal else {})
                )
            if span:
                span.rename(f"{method} {route}")
                attributes = {
                    "http.request.method": method,
                    "http.route": route,
                    "http.response.status_code": status,
                    **named(state.key_name, "tokenloom."),
                }
                span.end(attributes, error=refusal if status >= 500 else "")

    def _route(self, scope: Scope) -> str:
        if scope["path"] in self.paths:  # also when it was refused before routing
            return str(scope["path"])
        return getattr(scope.get("route"), "path", "other")

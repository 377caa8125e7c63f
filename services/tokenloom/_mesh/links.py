"""A client's open links, and the servers that it has set aside."""

from collections.abc import Callable, Collection

import grpc

from tokenloom._errors import TokenloomError
from tokenloom._mesh.link import Link
from tokenloom._mesh.routing import Route
from tokenloom._rpc import failures
from tokenloom._rpc.transport import HEARTBEAT_SECONDS, MISSED_HEARTBEATS
from tokenloom.v1.generate_pb2 import GenerateResponse

# Time is counted in ticks, so that a pause of this process is not blamed on a worker.
TICK_SECONDS = 0.1
SILENCE_SECONDS = MISSED_HEARTBEATS * HEARTBEAT_SECONDS
_PROBE_TICKS = 5


class Links:
    """A server that was lost or is leaving gets no generation until a new link hears from it.

    Behind a load balancer, that link may well reach another process.
    """

    def __init__(
        self,
        open_channel: Callable[[str], grpc.Channel],
        on_response: Callable[[Link, GenerateResponse], None],
        on_lost: Callable[[Link, TokenloomError], None],
    ) -> None:
        self._open_channel = open_channel
        self._callbacks = on_response, on_lost
        self._open: set[Link] = set()
        self._current: dict[str, Link] = {}  # by endpoint: those that are not going away
        self._ticks = 0
        self.set_aside: dict[str, TokenloomError] = {}

    def to(self, route: Route) -> Link:
        if route.endpoint not in self._current:
            channel = self._open_channel(route.address)
            link = Link(route.endpoint, route.address, channel, *self._callbacks)
            self._current[route.endpoint] = link
            self._open.add(link)
        return self._current[route.endpoint]

    def is_open(self, link: Link) -> bool:
        return link in self._open

    def hear(self, link: Link, response: GenerateResponse) -> None:
        link.heard, link.silent_ticks = True, 0
        if response.HasField("go_away"):
            self._retire(link, failures.unavailable("draining", response.go_away.reason))
            link.going_away = True
        elif not link.going_away:
            self.set_aside.pop(link.endpoint, None)

    def drop(self, link: Link, error: TokenloomError | None = None) -> None:
        self._retire(link, error)
        self._open.remove(link)
        link.close()

    def tick(self, listed: Collection[Route]) -> list[Link]:
        """Probes and tidies up. Returns the links that have been silent for too long."""
        self._ticks += 1
        if self._ticks % _PROBE_TICKS == 0:
            routes = {route.endpoint: route for route in listed}
            self.set_aside = {e: error for e, error in self.set_aside.items() if e in routes}
            for endpoint in self.set_aside:
                self.to(routes[endpoint])
            for link in list(self._open):
                if not link.calls and link.endpoint not in routes:
                    self.drop(link)
        for link in self._open:
            link.silent_ticks += 1
        return [k for k in self._open if k.silent_ticks * TICK_SECONDS > SILENCE_SECONDS]

    def close(self) -> None:
        for link in list(self._open):
            self.drop(link)

    def _retire(self, link: Link, error: TokenloomError | None) -> None:
        if self._current.get(link.endpoint) is link:
            del self._current[link.endpoint]
            if error:
                self.set_aside[link.endpoint] = error

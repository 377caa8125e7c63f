"""A client's open links, and the servers that it has set aside."""

from collections.abc import Callable, Collection

import grpc

from tokenloom._mesh.link import Link
from tokenloom._mesh.routing import Route
from tokenloom._rpc.transport import HEARTBEAT_SECONDS, MISSED_HEARTBEATS
from tokenloom.errors import TokenloomError
from tokenloom.v1.generate_pb2 import GenerateResponse

# Time is counted in ticks, so that a pause of this process is not blamed on a worker.
TICK_SECONDS = 0.1
SILENCE_SECONDS = MISSED_HEARTBEATS * HEARTBEAT_SECONDS
_PROBE_TICKS = 5


class Links:
    """A server whose link broke gets no generation until a new link hears from it."""

    def __init__(
        self,
        open_channel: Callable[[str], grpc.Channel],
        on_response: Callable[[Link, GenerateResponse], None],
        on_lost: Callable[[Link, TokenloomError], None],
    ) -> None:
        self._open_channel = open_channel
        self._callbacks = on_response, on_lost
        self._open: dict[str, Link] = {}  # by endpoint
        self._ticks = 0
        self.set_aside: dict[str, TokenloomError] = {}

    def usable(self, route: Route) -> bool:
        link = self._open.get(route.endpoint)
        return route.endpoint not in self.set_aside and not (link and link.going_away)

    def to(self, route: Route) -> Link:
        if route.endpoint not in self._open:
            channel = self._open_channel(route.address)
            link = Link(route.endpoint, route.address, channel, *self._callbacks)
            self._open[route.endpoint] = link
        return self._open[route.endpoint]

    def is_open(self, link: Link) -> bool:
        return self._open.get(link.endpoint) is link

    def hear(self, link: Link) -> None:
        link.heard, link.silent_ticks = True, 0
        self.set_aside.pop(link.endpoint, None)

    def drop(self, link: Link, error: TokenloomError | None = None) -> None:
        del self._open[link.endpoint]
        link.close()
        if error:
            self.set_aside[link.endpoint] = error

    def tick(self, listed: Collection[Route]) -> list[Link]:
        """Probes and tidies up. Returns the links that have been silent for too long."""
        self._ticks += 1
        if self._ticks % _PROBE_TICKS == 0:
            routes = {route.endpoint: route for route in listed}
            self.set_aside = {e: error for e, error in self.set_aside.items() if e in routes}
            for endpoint in self.set_aside:
                self.to(routes[endpoint])
            for link in list(self._open.values()):
                if not link.calls and link.endpoint not in routes:
                    self.drop(link)
        for link in self._open.values():
            link.silent_ticks += 1
        return [k for k in self._open.values() if k.silent_ticks * TICK_SECONDS > SILENCE_SECONDS]

    def close(self) -> None:
        for link in list(self._open.values()):
            self.drop(link)

"""A client's open links, and the servers that it has set aside."""

from collections.abc import Callable, Collection

from tokenloom._errors import TokenloomError
from tokenloom.internal.mesh.dispatch.link import Link
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.routes import Route
from tokenloom.internal.rpc.transport import HEARTBEAT_SECONDS, MISSED_HEARTBEATS
from tokenloom.v1.generate_pb2 import GenerateResponse

# Time is counted in ticks, so that a pause of this process is not blamed on a worker.
TICK_SECONDS = 0.1
SILENCE_SECONDS = MISSED_HEARTBEATS * HEARTBEAT_SECONDS
_SILENT_TICKS = round(SILENCE_SECONDS / TICK_SECONDS)
_PROBE_TICKS = 5


class Links:
    """A server that was lost or is leaving gets no generation until a new link hears from it.

    Behind a load balancer, that link may well reach another process. A server that is only silent
    may wake, so its link stays open, and takes what no other server can.
    """

    def __init__(self, open_link: Callable[[Route], Link]) -> None:
        self._open_link = open_link
        self._open: set[Link] = set()
        self._current: dict[str, Link] = {}  # by endpoint: those that are not going away
        self._ticks = 0
        self.set_aside: dict[str, TokenloomError] = {}

    def to(self, route: Route) -> Link:
        silent = route.endpoint in self.set_aside and self.silent_link(route)
        return silent or self._dial(route)

    def silent_link(self, route: Route) -> Link | None:
        """The link to a server that has been heard, and has neither left nor spoken lately."""
        links = (link for link in self._open if link.endpoint == route.endpoint)
        return next((k for k in links if k.heard and is_silent(k) and not k.going_away), None)

    def pausing(self) -> set[str]:
        """Endpoints that are falling silent or have just woken, so that their leases may lapse."""
        return {link.endpoint for link in self._open if _is_pausing(link)}

    def is_open(self, link: Link) -> bool:
        return link in self._open

    def hear(self, link: Link, response: GenerateResponse) -> None:
        link.heard, link.silent_ticks = True, 0
        if response.HasField("go_away"):
            self._retire(link, Reason.DRAINING.error(response.go_away.reason))
            link.going_away = True
        elif not link.going_away:
            self.set_aside.pop(link.endpoint, None)
            # It displaces an unanswered probe, whose silence would be taken for a wrong address.
            if not self._current.setdefault(link.endpoint, link).heard:
                self._current[link.endpoint] = link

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
                self._dial(routes[endpoint])
            for link in [k for k in self._open if k.idle and not _is_pausing(k)]:
                replaced = self._current.get(link.endpoint) is not link and not link.going_away
                if replaced or link.endpoint not in routes:
                    self.drop(link)
        for link in self._open:
            link.silent_ticks += 1
            pausing = link.silent_ticks > _SILENT_TICKS / 2
            link.ticks_since_pause = 0 if pausing else link.ticks_since_pause + 1
            if link.silent_ticks == _SILENT_TICKS + 1:
                self._retire(link, silence_of(link))
        return list(filter(is_silent, self._open))

    def close(self) -> None:
        for link in list(self._open):
            self.drop(link)

    def _dial(self, route: Route) -> Link:
        if route.endpoint not in self._current:
            link = self._current[route.endpoint] = self._open_link(route)
            self._open.add(link)
        return self._current[route.endpoint]

    def _retire(self, link: Link, error: TokenloomError | None) -> None:
        if self._current.get(link.endpoint) is link:
            del self._current[link.endpoint]
            if error:
                self.set_aside[link.endpoint] = error


def is_silent(link: Link) -> bool:
    return link.silent_ticks > _SILENT_TICKS


def silence_of(link: Link) -> TokenloomError:
    message = f"{link.address}: no heartbeat for {SILENCE_SECONDS:g} s"
    return Reason.UNREACHABLE.error(message)


def _is_pausing(link: Link) -> bool:
    return link.heard and not link.going_away and link.ticks_since_pause < _SILENT_TICKS

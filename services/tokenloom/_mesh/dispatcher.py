"""Places generations on workers, and moves them when a worker is lost, full or leaving.

Every method is called with the mesh's lock held, and none of them waits.
"""

import itertools
import logging
import random
import time

import grpc

from tokenloom._errors import TokenloomError
from tokenloom._mesh import routing
from tokenloom._mesh.call import Call
from tokenloom._mesh.directory import Directory
from tokenloom._mesh.link import Link
from tokenloom._mesh.links import SILENCE_SECONDS, Links
from tokenloom._mesh.routing import Route
from tokenloom._rpc import failures
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.registry_pb2 import WORKER_STATE_READY, WORKER_STATE_UNHEALTHY

log = logging.getLogger("tokenloom")

# How long a client that has just started waits for a complete list of workers, and how long
# if its attempts to connect are being refused.
_SETTLE_SECONDS, _REFUSED_SETTLE_SECONDS = 5.0, 2.0
_MAX_FRUITLESS_TRIES = 3
_MAX_HOLD_TICKS = 15


class Dispatcher:
    def __init__(self, directory: Directory, links: Links, replica_wait: float) -> None:
        self._directory = directory
        self._links = links
        self._replica_wait = replica_wait
        self._created_at = time.monotonic()
        self._ids = itertools.count(1)
        self._live: set[Call] = set()
        self._parked: dict[Call, None] = {}  # live but on no worker, oldest first
        self._offered: set[Call] = set()  # their worker awaits the answer to a Handoff

    @property
    def settling(self) -> bool:
        patience = _REFUSED_SETTLE_SECONDS if self._directory.refused else _SETTLE_SECONDS
        return not self._directory.settled and time.monotonic() < self._created_at + patience

    def usable(self, route: Route) -> bool:
        return (
            route.worker.state == WORKER_STATE_READY and route.endpoint not in self._links.set_aside
        )

    def why_unusable(self, routes: list[Route]) -> TokenloomError:
        for route in routes:
            if error := self._links.set_aside.get(route.endpoint):
                return error
        message = "no worker for this model is taking requests"
        if any(r.worker.state == WORKER_STATE_UNHEALTHY for r in routes):
            message += ": an engine or upstream server is down, and its worker's log says why"
        return failures.unavailable("no_workers", message)

    def begin(self, call: Call) -> None:
        self._live.add(call)
        self._place(call)

    def grant(self, call: Call, tokens: int) -> None:
        call.credit += tokens
        if call.link:
            call.link.send(pb.GenerateRequest(id=call.id, grant=pb.Grant(tokens=tokens)))

    def update(self, call: Call, update: pb.Update) -> None:
        call.unanswered_updates.append(update)
        if call.link:
            call.link.send(pb.GenerateRequest(id=call.id, update=update))

    def fail(self, call: Call, error: TokenloomError) -> None:
        if call in self._live:
            if call.link:
                call.link.send(pb.GenerateRequest(id=call.id, cancel=pb.Cancel()))
            self._end(call, pb.Event(failed=failures.to_proto(error)))

    def fail_all(self, error: TokenloomError) -> None:
        for call in list(self._live):
            self.fail(call, error)

    def take_response(self, link: Link, response: pb.GenerateResponse) -> None:
        first_word = not link.heard
        self._links.hear(link, response)
        for event in response.events:
            if (call := link.calls.get(event.id)) is None:
                continue
            kind = event.WhichOneof("kind")
            if kind == "finished":
                self._end(call, event)
            elif kind == "failed":
                self._take_failure(call, link, event)
            elif kind == "handoff":
                self._offered.add(call)
                self._answer_handoff(call)
            elif kind:
                call.deliver(event, kind)
                if call.observer:
                    call.observer.took(event, kind)
        for call in list(self._offered) if first_word else ():
            self._answer_handoff(call)

    def lose(self, link: Link, error: TokenloomError) -> None:
        self._links.drop(link, error)
        if link.calls:
            log.warning("moving %d generations from %s", len(link.calls), error)
        for call in list(link.calls.values()):
            # A server that never spoke, or that said it was leaving, is not this call's doing.
            self._move(call, error, crashed=link.heard and not link.going_away)

    def tick(self) -> None:
        for link in self._links.tick(self._directory.routes):
            message = f"{link.address}: no heartbeat for {SILENCE_SECONDS:g} s"
            self.lose(link, failures.unavailable("unreachable", message))
        now = time.monotonic()
        for call in [c for c in self._live if c.deadline is not None and c.deadline <= now]:
            self.fail(call, failures.timed_out())
        for call in self._parked:
            call.refused_by.clear()
        self.place_parked()

    def place_parked(self) -> None:
        for call in list(self._parked):
            self._place(call)

    def _take_failure(self, call: Call, link: Link, event: pb.Event) -> None:
        error = failures.from_proto(event.failed)
        assert call.route
        if call.route.gateway:  # which has tried its replicas already
            movable = error.reason in ("draining", "shut_down")
        else:
            elsewhere = error.reason in ("overloaded", *failures.UNSUPPORTED)
            movable = elsewhere or error.code == grpc.StatusCode.UNAVAILABLE
        if movable:
            call.refused_by.add(link.endpoint)
            if error.reason.startswith("upstream_"):
                call.failed_upstream.add(link.endpoint)
            self._move(call, error, crashed=error.reason in ("engine_stalled", "engine_crashed"))
        else:
            self._end(call, event)

    def _answer_handoff(self, call: Call) -> None:
        assert call.link
        try:
            # Never this worker, which has sent GoAway.
            replica = self._choose(call, may_restart=False)
        except TokenloomError:
            replica = None
        if replica and not self._links.to(replica).heard:
            return  # a listing can be stale: the offer stands until some replica has answered
        self._offered.remove(call)
        decision = (
            pb.HANDOFF_DECISION_RESUME_ELSEWHERE if replica else pb.HANDOFF_DECISION_FINISH_HERE
        )
        answer = pb.HandoffAnswer(decision=decision)
        call.link.send(pb.GenerateRequest(id=call.id, handoff_answer=answer))
        if replica:
            self._detach(call)
            if call.observer:
                call.observer.displaced("handoff", crashed=False)
            call.waiting_since = time.monotonic()
            self._attach(call, replica)

    def _move(self, call: Call, error: TokenloomError, crashed: bool) -> None:
        self._detach(call)
        if not call.resumable:
            self.fail(call, failures.broke_off(error))
            return
        if call.observer:
            call.observer.displaced(error.reason, crashed)
        # That one replica cannot do it says less than why one that could has not.
        if not (error.reason in failures.UNSUPPORTED and call.last_error):
            call.last_error = error
        call.interrupted |= crashed or call.started
        if crashed or call.progressed:
            call.waiting_since = time.monotonic()
        if crashed and not call.progressed:
            call.fruitless_tries += 1
        if call.fruitless_tries >= _MAX_FRUITLESS_TRIES:
            message = (
                f"given up: {call.fruitless_tries} workers in a row failed before this request "
                f"gained a token, so it may be the cause. The last: {error}"
            )
            self.fail(call, TokenloomError(grpc.StatusCode.INTERNAL, "kills_workers", message))
            return
        # Scatters a suspect batch, so that the innocent do not fall with the culprit each time.
        call.hold_ticks = random.randint(1, _MAX_HOLD_TICKS) if call.fruitless_tries > 1 else 0
        self._place(call)

    def _place(self, call: Call) -> None:
        try:
            route = self._choose(call)
        except TokenloomError as error:
            self._wait_or_fail(call, error)
            return
        if call.hold_ticks:
            call.hold_ticks -= 1
            self._parked[call] = None
        else:
            self._attach(call, route)

    def _choose(self, call: Call, may_restart: bool = True) -> Route:
        replicas = self._directory.replicas(call.model)
        tried = call.refused_by | call.failed_upstream
        untried = {r: m for r, m in replicas.items() if self.usable(r) and r.endpoint not in tried}
        routes = call.suitable(untried, may_restart)
        if not routes:
            raise call.last_error or self.why_unusable(list(replicas))
        return routing.choose(routes, call.prefixes)

    def _wait_or_fail(self, call: Call, error: TokenloomError) -> None:
        if call.interrupted and (call.started or error.code == grpc.StatusCode.UNAVAILABLE):
            if time.monotonic() - call.waiting_since < self._replica_wait:
                self._parked[call] = None
                return
            message = (
                f"the worker was lost, and no replica of the same model appeared within "
                f"{self._replica_wait:g} s: {call.last_error or error}"
            )
            self.fail(call, failures.unavailable("worker_lost", message))
        elif self.settling and error.reason in ("no_registry", "no_workers", "model_not_found"):
            self._parked[call] = None
        else:
            self.fail(call, error)

    def _attach(self, call: Call, route: Route) -> None:
        self._parked.pop(call, None)
        link = self._links.to(route)
        call.link, call.route, call.id, call.progressed = link, route, next(self._ids), False
        link.calls[call.id] = call
        route.own_calls += 1
        start = call.next_start(route, time.monotonic())
        if call.observer:
            call.observer.placed(route, start)
        link.send(pb.GenerateRequest(id=call.id, start=start))
        for update in call.unanswered_updates:
            link.send(pb.GenerateRequest(id=call.id, update=update))

    def _detach(self, call: Call) -> None:
        if call.link and call.route:
            del call.link.calls[call.id]
            call.route.own_calls -= 1
        call.link = call.route = None
        self._offered.discard(call)

    def _end(self, call: Call, event: pb.Event) -> None:
        self._detach(call)
        self._live.remove(call)
        self._parked.pop(call, None)
        if call.observer:
            call.observer.ended(event)
        call.deliver(event, event.WhichOneof("kind"))

"""Places generations on workers, and moves them when a worker is lost, full or leaving.

Every method is called with the mesh's lock held, and none of them waits. Time comes only from
`tick` and from the clock that is passed in.
"""

import itertools
import logging
import random
from collections.abc import Callable

from grpc import StatusCode

from tokenloom._errors import TokenloomError
from tokenloom.internal.mesh.dispatch.call import Call
from tokenloom.internal.mesh.dispatch.link import Link
from tokenloom.internal.mesh.dispatch.links import TICK_SECONDS, Links, is_silent, silence_of
from tokenloom.internal.mesh.dispatch.replicas import Replicas
from tokenloom.internal.reasons import Reason, Recovery, recovery
from tokenloom.internal.routing.directory import Directory
from tokenloom.internal.routing.routes import Route
from tokenloom.internal.rpc import failures
from tokenloom.v1 import generate_pb2 as pb

log = logging.getLogger("tokenloom")

# How long a client that has just started waits for a complete list of workers, and how long
# if its attempts to connect are being refused.
_SETTLE_SECONDS, _REFUSED_SETTLE_SECONDS = 5.0, 2.0
_MAX_FRUITLESS_TRIES = 3
_MAX_HOLD_TICKS = 15
# A stream that has no other replica goes back, this often, to one whose engine has failed it.
_FORGIVE_TICKS = 10
# gRPC gives a silent connection up after 20 s or more. An earlier end means a death.
_DEATH_WITHIN_TICKS = 150


class Dispatcher:
    def __init__(
        self, directory: Directory, links: Links, replica_wait: float, clock: Callable[[], float]
    ) -> None:
        self._directory = directory
        self._links = links
        self._replicas = Replicas(directory, links)
        self._replica_wait = replica_wait
        self._clock = clock
        self._created_at = clock()
        self._ids = itertools.count(1)
        self._live: set[Call] = set()
        self._link_of: dict[Call, Link] = {}  # live and on a worker
        self._parked: dict[Call, None] = {}  # live but on no worker, oldest first
        self._offered: set[Call] = set()  # their worker awaits the answer to a Handoff

    @property
    def settling(self) -> bool:
        patience = _REFUSED_SETTLE_SECONDS if self._directory.refused else _SETTLE_SECONDS
        return not self._directory.settled and self._clock() < self._created_at + patience

    def begin(self, call: Call) -> None:
        self._live.add(call)
        self._place(call)

    def grant(self, call: Call, tokens: int) -> None:
        call.credit += tokens
        if link := self._link_of.get(call):
            link.send(pb.GenerateRequest(id=call.id, grant=pb.Grant(tokens=tokens)))

    def update(self, call: Call, update: pb.Update) -> None:
        call.unanswered_updates.append(update)
        if link := self._link_of.get(call):
            link.send(pb.GenerateRequest(id=call.id, update=update))

    def fail(self, call: Call, error: TokenloomError) -> None:
        if call in self._live:
            if link := self._link_of.get(call):
                link.send(pb.GenerateRequest(id=call.id, cancel=pb.Cancel()))
            self._end(call, pb.Event(failed=failures.to_proto(error)))

    def fail_all(self, error: TokenloomError) -> None:
        for call in list(self._live):
            self.fail(call, error)

    def take_response(self, link: Link, response: pb.GenerateResponse) -> None:
        first_word = not link.heard
        if is_silent(link):
            link.suspects.clear()
            for waiting in link.calls.values():
                waiting.waited_ticks = 0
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
                if call.observer and not event.recalled:  # those were counted when they were new
                    call.observer.took(event, kind)
        for call in list(self._offered) if first_word else ():
            self._answer_handoff(call)

    def lose(self, link: Link, error: TokenloomError) -> None:
        self._links.drop(link, error)
        if link.calls:
            log.warning("moving %d generations from %s", len(link.calls), error)
        # No call is blamed if the server never spoke, said that it was leaving or only fell silent.
        died = link.heard and not link.going_away and link.silent_ticks < _DEATH_WITHIN_TICKS
        for call in list(link.suspects) if died else ():
            self._blame(call, error)
        for call in list(link.calls.values()):
            call.interrupted |= link.heard and not link.going_away
            self._move(call, link, error, crashed=died)

    def tick(self) -> None:
        for link in self._links.tick(self._directory.routes):
            if link.heard:
                self._leave_if_possible(link)
            else:
                self.lose(link, silence_of(link))
        now = self._clock()
        for call in [c for c in self._live if c.deadline is not None and c.deadline <= now]:
            self.fail(call, failures.timed_out())
        for call in self._parked:
            call.refused_by.clear()
            call.waited_ticks += 1
            if call.started and not call.waited_ticks % _FORGIVE_TICKS:
                call.failed_upstream.clear()
        self.place_parked()

    def place_parked(self) -> None:
        for call in list(self._parked):
            self._place(call)

    def _leave_if_possible(self, link: Link) -> None:
        """Moves the calls of a silent server that can go elsewhere. The rest wait for it."""
        error, held = silence_of(link), len(link.calls)
        for call in list(link.calls.values()):
            call.waited_ticks += 1
            if replica := call.resumable and self._replicas.awake(call):
                link.send(pb.GenerateRequest(id=call.id, cancel=pb.Cancel()))
                link.suspects.update(() if call.progressed else [call])
                call.interrupted, call.waited_ticks = True, 0
                self._transfer(call, replica, error.reason)
            elif call.waited_ticks * TICK_SECONDS > self._replica_wait:
                self.fail(call, self._lost(error) if call.resumable else failures.broke_off(error))
        if moved := held - len(link.calls):
            log.warning("moving %d generations from %s", moved, error)
        for move in list(link.unary_calls.values()):
            move()

    def _transfer(self, call: Call, replica: Route, reason: str) -> None:
        self._detach(call)
        if call.observer:
            call.observer.displaced(reason, crashed=reason != "handoff")
        self._attach(call, replica)

    def _take_failure(self, call: Call, link: Link, event: pb.Event) -> None:
        error = failures.from_proto(event.failed)
        if call.started and failures.is_unenforceable(error):  # a newer replica did compile it
            error = Reason.UNSUPPORTED_PARAMETER.error(error.message, error.field)
        plan = recovery(error)
        assert call.route
        if (Recovery.LEAVE_GATEWAY if call.route.gateway else Recovery.MOVE) not in plan:
            self._end(call, event)
            return
        call.refused_by.add(link.endpoint)
        # Such a worker has a successor, whose listing may not have reached us yet.
        call.interrupted |= bool(call.route.worker.stand_in or call.route.worker.superseded)
        if Recovery.AWAIT_ROOM in plan and call.accepted_here:  # the call had only waited there
            call.begin_again()
        elif Recovery.AWAIT_ROOM in plan and call.under_way:  # a full replica is not a lost replica
            call.waited_ticks = 0
        if Recovery.AVOID_REPLICA in plan:
            if call.progressed:  # the replicas that failed before may have recovered since
                call.failed_upstream.clear()
            call.failed_upstream.add(link.endpoint)
            call.fruitless_tries += call.started and not call.progressed
            if call.fruitless_tries >= _MAX_FRUITLESS_TRIES:
                self._end(call, event)
                return
        self._move(call, link, error, crashed=Recovery.COUNT_CRASH in plan)

    def _answer_handoff(self, call: Call) -> None:
        replica = self._replicas.successor(call)  # this worker has sent GoAway
        if replica and not self._links.to(replica).heard:
            return  # a listing can be stale: the offer stands until some replica has answered
        self._offered.remove(call)
        decision = (
            pb.HANDOFF_DECISION_RESUME_ELSEWHERE if replica else pb.HANDOFF_DECISION_FINISH_HERE
        )
        answer = pb.HandoffAnswer(decision=decision)
        self._link_of[call].send(pb.GenerateRequest(id=call.id, handoff_answer=answer))
        if replica:
            call.waited_ticks = 0
            self._transfer(call, replica, "handoff")

    def _move(self, call: Call, link: Link, error: TokenloomError, crashed: bool) -> None:
        """Takes a call off `link`, and places, parks or fails the call."""
        self._detach(call)
        if not call.resumable:
            self.fail(call, failures.broke_off(error))
            return
        if call.observer:
            call.observer.displaced(error.reason, crashed)
        # Prefer a capable replica's error to another's "unsupported".
        if not (Recovery.SEEK_SUPPORT in recovery(error) and call.last_error):
            call.last_error = error
        call.interrupted |= crashed or call.started
        # On a silent link, the call's wait has begun already.
        if crashed or (call.progressed and not is_silent(link)):
            call.waited_ticks = 0
        if crashed and self._blame(call, error):
            return
        # Random holds scatter a batch that crashed, so that its calls do not crash together again.
        call.hold_ticks = random.randint(1, _MAX_HOLD_TICKS) if call.fruitless_tries > 1 else 0
        self._place(call)

    def _blame(self, call: Call, death: TokenloomError) -> bool:
        """Holds a worker's death against a call that it had. Returns whether that ends the call."""
        call.fruitless_tries += not call.progressed
        if call.fruitless_tries < _MAX_FRUITLESS_TRIES:
            return False
        message = (
            f"given up: {call.fruitless_tries} workers in a row failed before this request "
            f"gained a token, so it may be the cause. The last: {death}"
        )
        self.fail(call, Reason.KILLS_WORKERS.error(message))
        return True

    def _place(self, call: Call) -> None:
        try:
            route = self._replicas.choose(call)
        except TokenloomError as error:
            self._wait_or_fail(call, error)
            return
        if call.hold_ticks:
            call.hold_ticks -= 1
            self._parked[call] = None
        else:
            self._attach(call, route)

    def _wait_or_fail(self, call: Call, error: TokenloomError) -> None:
        if call.interrupted and (call.under_way or error.code == StatusCode.UNAVAILABLE):
            if call.waited_ticks * TICK_SECONDS < self._replica_wait:
                self._parked[call] = None
            else:
                self.fail(call, self._lost(call.last_error or error))
        elif self.settling and Recovery.AWAIT_LISTING in recovery(error):
            self._parked[call] = None
        else:
            self.fail(call, error)

    def _lost(self, cause: TokenloomError) -> TokenloomError:
        message = (
            f"the worker was lost, and no replica of the same model appeared within "
            f"{self._replica_wait:g} s: {cause}"
        )
        return Reason.WORKER_LOST.error(message)

    def _attach(self, call: Call, route: Route) -> None:
        self._parked.pop(call, None)
        link = self._link_of[call] = self._links.to(route)
        call.route, call.id = route, next(self._ids)
        call.accepted_here = call.progressed = False
        link.calls[call.id] = call
        route.own_calls += 1
        start = call.next_start(route, self._clock())
        if call.observer:
            call.observer.placed(route, start)
        link.send(pb.GenerateRequest(id=call.id, start=start))
        for update in call.unanswered_updates:
            link.send(pb.GenerateRequest(id=call.id, update=update))

    def _detach(self, call: Call) -> None:
        if call.route:
            del self._link_of.pop(call).calls[call.id]
            call.route.own_calls -= 1
            call.route = None
        self._offered.discard(call)

    def _end(self, call: Call, event: pb.Event) -> None:
        self._detach(call)
        self._live.remove(call)
        self._parked.pop(call, None)
        if call.observer:
            call.observer.ended(event)
        call.deliver(event, event.WhichOneof("kind"))

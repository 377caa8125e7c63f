"""One generation as its caller sees it, across however many workers write it."""

from collections import deque
from collections.abc import Callable

from tokenloom._errors import TokenloomError
from tokenloom.internal.images import image_bytes
from tokenloom.internal.mesh.delivered import Delivered, DeliveredText
from tokenloom.internal.mesh.observer import CallObserver
from tokenloom.internal.resuming.event_log import EventLog
from tokenloom.internal.routing.prefixes import prefixes_of
from tokenloom.internal.routing.routes import Route
from tokenloom.internal.rpc.callers import reply_is_whole
from tokenloom.internal.rpc.deadlines import deadline_of, set_timeout
from tokenloom.internal.rpc.transport import MAX_REQUEST_BYTES, credit_cost
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import CAPABILITY_RESUME, CAPABILITY_RESUME_TEXT, Model

_MAX_LOG_BYTES = 4 * 2**20


class Call:
    """Keeps all that has been delivered, so that any replica can continue from exactly there."""

    def __init__(self, start: pb.Start, emit: Callable[[pb.Event], object], now: float) -> None:
        self.start = start
        self.emit = emit
        self.observer: CallObserver | None = None
        self.prefixes = prefixes_of(start.spec)
        self.image_bytes = image_bytes(start.spec.chat)
        self.deadline = deadline_of(start, now)
        self.credit = start.window
        self._delivered = Delivered(start.resume)
        self.history = self._delivered.history
        self.unanswered_updates: deque[pb.Update] = deque()
        self._model = start.spec.model or start.resume.accepted.model
        self._reply_is_whole = reply_is_whole.get()
        self._announced = False  # the caller has had an Accepted
        self._untold_moves: list[pb.Move] = []
        self._inexact = False
        # What a replica is given to remember. None if it would not be the whole of the answer.
        remembered = start.recall.key and not start.HasField("resume")
        self._log = EventLog() if remembered else None

        # Where it runs now, if anywhere.
        self.route: Route | None = None
        self.id = 0  # on the current link
        self.accepted_here = False
        self.progressed = False  # this try has delivered a token

        # How the search for a worker is going.
        self.waited_ticks = 0  # parked or on a silent worker, since the last acceptance
        self.interrupted = self.under_way  # the call lost a worker, so it waits for a replica
        self.fruitless_tries = 0  # workers in a row that died before delivering a token
        self.hold_ticks = 0  # before the next placement
        self.refused_by: set[str] = set()
        self.failed_upstream: set[str] = set()  # cleared only once the call has begun
        self.last_error: TokenloomError | None = None

    @property
    def _text(self) -> DeliveredText | None:
        return self._delivered.text

    @property
    def started(self) -> bool:
        """Whether a worker has accepted the call, and told enough for a replica to resume it."""
        return self._text.continuable if self._text else self.history.HasField("accepted")

    @property
    def under_way(self) -> bool:
        """Whether its caller has a part of the answer, from this call or from a lost connection."""
        return self.started or self.start.recall.reconnected

    @property
    def resumable(self) -> bool:
        return self._delivered.resumable

    @property
    def prefers_restart(self) -> bool:
        """An unstreamed reply can be asked anew of any replica, which beats waiting to resume."""
        return self._reply_is_whole and self._text is not None

    @property
    def model(self) -> str:
        """The name asked for or, if none was, that of the model which accepted it."""
        return self._model

    def suitable(self, replicas: dict[Route, Model], may_restart: bool) -> list[Route]:
        """The replicas that can take the call. If some give the same tokens, only those."""
        if self._text:
            return _able_to_continue(self._text, replicas)
        if not self.started:
            return list(replicas)
        history = self.history
        untouched = not (history.token_ids or history.prompt_logprob_count or history.updates)
        return self._able_to_resume(replicas) or [
            route for route in replicas if may_restart and untouched and not route.resumes
        ]

    def continues_alike_on(self, model: Model) -> bool:
        """Whether a replica has the first worker's numerics, and room for the whole answer."""
        accepted, updates = self.history.accepted, self.history.updates
        max_tokens = (updates[-1] if updates else accepted).parameters.max_tokens
        has_room = model.context_length >= len(accepted.prompt_token_ids) + max_tokens
        # After a "+" come the numerics of the images, which no model lists.
        return has_room and model.numerics_id == accepted.numerics_id.partition("+")[0]

    def _able_to_resume(self, replicas: dict[Route, Model]) -> list[Route]:
        accepted = self.history.accepted
        prompt_tokens = len(accepted.prompt_token_ids)
        able = {
            route: self.continues_alike_on(model)
            for route, model in replicas.items()
            if model.model_fingerprint == accepted.model_fingerprint
            and CAPABILITY_RESUME in model.capabilities
            and model.context_length >= prompt_tokens + len(self.history.token_ids)
        }
        return [route for route, exact in able.items() if exact] or list(able)

    def next_start(self, route: Route, now: float) -> pb.Start:
        start = pb.Start()
        start.CopyFrom(self.start)
        start.spec.model = self.model
        start.window = max(0, min(self.credit, 2**32 - 1))
        if self.deadline is not None:
            set_timeout(start, self.deadline - now)
        if self._text:
            start.resume.CopyFrom(self._text.resume())
        elif self.started and route.resumes:
            start.resume.CopyFrom(self.history)
        elif self.started:  # it begins again, under the seed that its caller was told
            start.ClearField("resume")
            start.spec.parameters.seed = self.history.accepted.parameters.seed
        if start.HasField("recall"):
            self._hand_over_log(start, route)
        return start

    def _hand_over_log(self, start: pb.Start, route: Route) -> None:
        start.recall.ClearField("events")  # a worker parses them unchecked, so only ours may go
        start.recall.ClearField("event_ends")
        wanted = start.HasField("resume") and not route.gateway
        limit_bytes = MAX_REQUEST_BYTES + self.image_bytes
        if wanted and self._log and start.ByteSize() + self._log.size_bytes < limit_bytes:
            self._log.write_to(start.recall)

    def begin_again(self) -> None:
        """Forgets its acceptance, but for the seed that its caller was told."""
        if self.started and not self._text:
            self.start.spec.parameters.seed = self.history.accepted.parameters.seed
            self.history.ClearField("accepted")

    def deliver(self, event: pb.Event, kind: str | None) -> None:
        """Records an event from the current worker, and passes it on unless it is a repeat."""
        if kind == "delta":
            self._delivered.add_delta(event)
            self.credit -= credit_cost(event.delta)
            self.progressed, self.fruitless_tries = True, 0
            if self._log is not None:
                self._log.append(event)
                if self._log.size_bytes > _MAX_LOG_BYTES:
                    self._log = None
        elif kind == "accepted":
            assert self.route
            self.accepted_here, self.waited_ticks = True, 0
            event.accepted.worker_address = event.accepted.worker_address or self.route.address
            self._model = self._model or event.accepted.model
            if self._log is not None and not self.started:
                self._log.cut(0)
                self._log.append(event)
            self._take_acceptance(event.accepted)
            if self._announced:
                self._note_move(event.accepted)
                return
            self._announced = True
        elif kind == "updated":
            self.unanswered_updates.popleft()
            self._log = None
            if not event.updated.HasField("refusal"):
                self.history.updates.append(event.updated)
        elif kind == "finished":
            event.finished.inexact |= self._inexact
        if self._untold_moves and kind in ("delta", "finished"):
            while self._untold_moves:  # they came before any that a gateway tells of
                event.moves.insert(0, self._untold_moves.pop())
        self.emit(event)

    def _note_move(self, accepted: pb.Accepted) -> None:
        move = pb.Move(
            position=self._delivered.tokens,
            worker_id=accepted.worker_id,
            worker_address=accepted.worker_address,
        )
        self._untold_moves.append(move)

    def _take_acceptance(self, accepted: pb.Accepted) -> None:
        self._delivered.model_fingerprint = accepted.model_fingerprint
        if not accepted.prompt_token_ids:  # an outside engine's, which may yet refuse
            self.history.ClearField("accepted")
            return
        self.refused_by, self.last_error = set(), None
        if self.started:
            self._inexact |= accepted.numerics_id != self.history.accepted.numerics_id
        else:
            self.history.accepted.CopyFrom(accepted)


def _able_to_continue(text: DeliveredText, replicas: dict[Route, Model]) -> list[Route]:
    """A replica whose context is too short would end the answer where it is, so it comes last."""
    tokens = text.usage.prompt_tokens + text.usage.completion_tokens
    able = {
        route: not 0 < model.context_length <= tokens
        for route, model in replicas.items()
        if CAPABILITY_RESUME_TEXT in model.capabilities
        and model.model_fingerprint == text.model_fingerprint
    }
    return [route for route, has_room in able.items() if has_room] or list(able)

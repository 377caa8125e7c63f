"""What the host asks of a runtime, and of the generations that a runtime starts."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, runtime_checkable

import grpc

from tokenloom import TokenloomError
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import is_resumed
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1 import model_pb2
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse
from tokenloom.v1.registry_pb2 import Load
from tokenloom.v1.worker_pb2 import StandByRequest, StandByResponse
from tokenloom_service.telemetry.logs import RequestLog
from tokenloom_worker.fairness import Owner
from tokenloom_worker.host.peers import Peers
from tokenloom_worker.host.timeline import Timeline

log = logging.getLogger(__name__)

# Time limits are counted in ticks, so that a suspended machine wakes up with no limit passed.
TICK_SECONDS = 0.1
REPORTED_PREFIXES = 512  # the most entries in Load.recent_prefixes


class Runtime(Protocol):
    """One way to serve a model. The host calls it on the event loop, with admitted requests.

    A runtime offers some of generate, embed, score and tokenize, and refuses the others by name.
    """

    @property
    def info(self) -> model_pb2.Model: ...

    @property
    def max_running(self) -> int: ...

    @property
    def ailment(self) -> str:
        """Why the runtime cannot take work at the moment, or ""."""

    @property
    def fatal_error(self) -> str:
        """Why the process must exit, or ""."""

    def generate(self, start: pb.Start, timeline: Timeline) -> "BaseGeneration":
        """The generation must neither emit an event nor end before this returns."""

    async def embed(self, request: EmbedRequest) -> EmbedResponse: ...

    async def score(self, request: ScoreRequest) -> ScoreResponse: ...

    async def tokenize(self, request: model_pb2.TokenizeRequest) -> model_pb2.TokenizeResponse: ...

    async def detokenize(self, request: model_pb2.DetokenizeRequest) -> str: ...

    def load(self) -> Load:
        """Every field but `waiting` and `max_running`, which the host fills in."""

    def tick(self) -> None:
        """Called every TICK_SECONDS."""

    def close(self, error: TokenloomError) -> None:
        """The host has ended every generation. Unfinished Embed calls may fail with `error`."""


@runtime_checkable
class SharesBlocks(Protocol):
    """A runtime whose KV cache can hold the contexts of other replicas."""

    def join(self, peers: Peers) -> None:
        """Until this is called, the runtime knows of no replica."""

    async def stand_by(self, request: StandByRequest) -> StandByResponse: ...


@runtime_checkable
class ServesAdapters(Protocol):
    """A runtime that finds a request's adapter by the name of the request's model."""

    @property
    def adapters(self) -> Sequence[model_pb2.Model]: ...


class BaseGeneration(ABC):
    """What every runtime's generation has: credit, a timeline, and exactly one end."""

    def __init__(self, start: pb.Start, timeline: Timeline) -> None:
        self.start = start
        self.owner = Owner.of(start.caller, start.request_id)
        self.priority = start.spec.priority
        self.timeline = timeline
        self.log = RequestLog(log, start.request_id)
        self.credit = start.window  # as the caller counts it
        self.ended = False
        self._emit = timeline.emit
        self._end_callbacks: list[Callable[[Any], object]] = []

    @property
    def is_dispensable(self) -> bool:
        """Whether the generation has only waited, so that its caller can still take a refusal."""
        streams = self.start.streamed and self.timeline.accepted
        return not (streams or self.timeline.begun or is_resumed(self.start))

    @abstractmethod
    def grant(self, tokens: int) -> None: ...

    @abstractmethod
    def update(self, update: pb.Update) -> None: ...

    @abstractmethod
    def offer_handoff(self) -> bool:
        """Pauses, and asks the caller to move to a replica. False if none could resume yet."""

    @abstractmethod
    def finish_here(self) -> None:
        """Goes on after an offer that the caller has not taken."""

    @abstractmethod
    def _release(self) -> None:
        """Gives up the generation's place in the engine."""

    def add_end_callback(self, callback: Callable[[Self], object]) -> None:
        """`callback` runs just before the last event is emitted."""
        self._end_callbacks.append(callback)

    def cancel(self) -> None:
        self.fail(failures.cancelled())

    def fail(self, error: TokenloomError) -> None:
        if not self.ended:
            log_failure(self.log, error)
            self._end(pb.Event(failed=failures.to_proto(error)))

    def _end(self, event: pb.Event) -> None:
        self.ended = True
        self._release()
        for callback in self._end_callbacks:
            callback(self)
        self._emit(event)


def log_failure(request_log: RequestLog, error: TokenloomError) -> None:
    level = logging.ERROR if error.code == grpc.StatusCode.INTERNAL else logging.DEBUG
    request_log.log(level, "failed: %s", error)

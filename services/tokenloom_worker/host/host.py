"""Admits requests to a runtime, and holds its generations to their time limits and to a drain."""

import asyncio
import logging
import secrets
from dataclasses import dataclass

from tokenloom import TokenloomError
from tokenloom.internal import images
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.deadlines import deadline_of
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1 import registry_pb2
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse
from tokenloom.v1.model_pb2 import Model
from tokenloom_service.rpc.session import Emit
from tokenloom_service.telemetry.logs import RequestLog
from tokenloom_worker.host.admission import Admission, CallLimit, ImageLimit
from tokenloom_worker.host.monitor import WorkerMonitor
from tokenloom_worker.host.runtime import (
    TICK_SECONDS,
    BaseGeneration,
    Runtime,
    ServesAdapters,
    log_failure,
)
from tokenloom_worker.host.threads import current_owner
from tokenloom_worker.host.timeline import Timeline
from tokenloom_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

MAX_EMBED_CALLS = 256
MAX_HELD_IMAGE_BYTES = 2**30
_HANDOFF_ANSWER_TICKS = 10
_HANDOFF_REPEAT_TICKS = 20


@dataclass
class _Timers:
    deadline: float | None
    unread_ticks: int = 0
    handoff_ticks: int = 0  # since the first offer


class Host:
    def __init__(self, runtime: Runtime, settings: WorkerSettings, monitor: WorkerMonitor) -> None:
        self.id = secrets.token_hex(6)
        self.runtime = runtime
        self.monitor = monitor
        self.draining = False
        self.calls = 0
        self._adapters = runtime.adapters if isinstance(runtime, ServesAdapters) else ()
        self._adapter_by_name = {name: info for info in self._adapters for name in info.names}
        self._embed_calls = CallLimit("Embed", MAX_EMBED_CALLS)
        self._images = ImageLimit(MAX_HELD_IMAGE_BYTES)
        self._reader_timeout = settings.reader_timeout
        self._loop = asyncio.get_running_loop()
        self._live: dict[BaseGeneration, _Timers] = {}
        self._admission = Admission(self._live, runtime.max_running + settings.max_waiting)

    @property
    def generations(self) -> int:
        return len(self._live)

    @property
    def live(self) -> list[BaseGeneration]:
        """Oldest first."""
        return list(self._live)

    @property
    def embed_calls(self) -> int:
        return self._embed_calls.total

    @property
    def state(self) -> "registry_pb2.WorkerState.ValueType":
        if self.runtime.why_unhealthy:
            return registry_pb2.WORKER_STATE_UNHEALTHY
        if self.draining:
            return registry_pb2.WORKER_STATE_DRAINING
        return registry_pb2.WORKER_STATE_READY

    @property
    def models(self) -> list[Model]:
        """The base model, then its adapters."""
        return [self.runtime.info, *self._adapters]

    def check_healthy(self) -> None:
        if why_unhealthy := self.runtime.why_unhealthy:
            raise Reason.UNHEALTHY.error(why_unhealthy)

    def model_named(self, name: str) -> Model:
        """A request that was sent straight to a worker may leave the model's name out."""
        own = self.runtime.info
        if name and name not in own.names and name not in self._adapter_by_name:
            raise failures.unknown_model(name, [*own.names, *self._adapter_by_name])
        return self._adapter_by_name.get(name, own)

    def runtime_for(self, name: str) -> Runtime:
        self.model_named(name)
        return self.runtime

    def load(self) -> registry_pb2.Load:
        load = self.runtime.load()
        load.waiting = max(0, len(self._live) - load.running - load.paused) + self.embed_calls
        load.max_running, load.calls = self.runtime.max_running, self.calls
        return load

    def start(self, start: pb.Start, emit: Emit) -> BaseGeneration:
        self.calls += 1
        timeline = Timeline(self.monitor, self.id, start, emit)
        try:
            self.check_healthy()
            self._images.check(start)
            self._admission.make_room(start)
            generation = self._generate(start, timeline)
        except TokenloomError as error:
            timeline.end(pb.Event(failed=failures.to_proto(error)))
            raise
        generation.add_end_callback(self._forget)
        self._images.hold(start, generation)
        self._live[generation] = _Timers(deadline_of(start, self._loop.time()))
        self._admission.note_change()
        return generation

    async def embed(self, runtime: Runtime, request: EmbedRequest) -> EmbedResponse:
        self.check_healthy()
        with self._embed_calls.held_by(current_owner().caller):
            return await runtime.embed(request)

    async def score(self, runtime: Runtime, request: ScoreRequest) -> ScoreResponse:
        """It counts as an Embed call: for the limit, in the load, and when the worker drains."""
        self.check_healthy()
        with self._embed_calls.held_by(current_owner().caller):
            return await runtime.score(request)

    def tick(self) -> None:
        self.runtime.tick()
        now = self._loop.time()
        for generation, timers in list(self._live.items()):
            timers.unread_ticks = timers.unread_ticks + 1 if generation.credit <= 0 else 0
            if timers.deadline is not None and now >= timers.deadline:
                generation.fail(failures.timed_out())
            elif timers.unread_ticks * TICK_SECONDS >= self._reader_timeout:
                message = f"nothing was read for {self._reader_timeout:g} s"
                generation.fail(Reason.READER_STALLED.error(message))
            elif self.draining:
                _keep_offering(generation, timers)

    def close(self) -> None:
        error = Reason.SHUT_DOWN.error("the worker has shut down")
        for generation in list(self._live):
            generation.fail(error)
        self.runtime.close(error)

    def _generate(self, start: pb.Start, timeline: Timeline) -> BaseGeneration:
        try:
            images.check_chat(start.spec.chat, self.model_named(start.spec.model))
            return self.runtime_for(start.spec.model).generate(start, timeline)
        except TokenloomError as error:
            log_failure(RequestLog(log, start.request_id), error)
            raise

    def _forget(self, generation: BaseGeneration) -> None:
        del self._live[generation]
        self._admission.note_change()


def _keep_offering(generation: BaseGeneration, timers: _Timers) -> None:
    """A handoff is offered again and again, because a replica may come up meanwhile."""
    phase = timers.handoff_ticks % _HANDOFF_REPEAT_TICKS
    if phase == 0 and not generation.offer_handoff():
        return
    if phase == _HANDOFF_ANSWER_TICKS:
        generation.finish_here()
    timers.handoff_ticks += 1

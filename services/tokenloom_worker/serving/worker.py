"""The set of live generations: admission, time limits, hand-over and the engine's health."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import grpc

from tokenloom._mesh.prefixes import RecentPrefixes, prefixes_of
from tokenloom._rpc import failures
from tokenloom._rpc.deadlines import deadline_of
from tokenloom._rpc.session import Emit
from tokenloom.errors import TokenloomError
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1 import registry_pb2
from tokenloom_worker.batch import BLOCK_TOKENS
from tokenloom_worker.engine.loop import Engine
from tokenloom_worker.engine.outputs import Output
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.serving.answer import grammar_field
from tokenloom_worker.serving.embedder import Embedder
from tokenloom_worker.serving.generation import Generation
from tokenloom_worker.serving.monitor import WorkerMonitor
from tokenloom_worker.serving.prepare import Prepared, prepare
from tokenloom_worker.serving.served_model import ServedModel
from tokenloom_worker.serving.timeline import Timeline, WatchedRunner
from tokenloom_worker.settings import WorkerSettings

# Limits are counted in ticks, so that a suspended machine wakes up with none of them passed.
TICK_SECONDS = 0.1
_HANDOFF_ANSWER_TICKS = 10
_HANDOFF_REPEAT_TICKS = 20
_REPORTED_PREFIXES = 512


@dataclass
class _Timers:
    deadline: float | None
    unread_ticks: int = 0
    draining_ticks: int = 0


class Worker:
    def __init__(
        self, model: ServedModel, settings: WorkerSettings, monitor: WorkerMonitor | None = None
    ) -> None:
        self.id = secrets.token_hex(6)
        self.model = model
        self.monitor = monitor or WorkerMonitor(settings)
        self.draining = False
        self.fatal_error = ""
        self._text_threads = ThreadPoolExecutor(4, "text")
        # Apart, so that grammars which are slow to compile hold no plain request up.
        self._grammar_threads = ThreadPoolExecutor(2, "grammar")
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._live: dict[Generation, _Timers] = {}
        self._by_sequence: dict[Sequence, Generation] = {}
        self._unscheduled: dict[Sequence, Timeline] = {}
        self._prefixes = RecentPrefixes(_REPORTED_PREFIXES)
        self._watched_step: object | None = None
        self._step_ticks = 0
        self._max_running, step_tokens = settings.batch_limits(model.on_gpu)
        runner = model.runner()
        self._engine = Engine(
            runner and WatchedRunner(runner, self._unscheduled),
            model.scheduler(self._max_running, step_tokens),
            publish=lambda outputs: self._loop.call_soon_threadsafe(self._take_outputs, outputs),
            on_crash=lambda error: self._loop.call_soon_threadsafe(self._take_crash, error),
        )
        self.embedder = Embedder(model, self._engine)

    @property
    def generations(self) -> int:
        return len(self._live)

    @property
    def state(self) -> "registry_pb2.WorkerState.ValueType":
        if self.fatal_error or self._step_seconds >= self._settings.stall_timeout:
            return registry_pb2.WORKER_STATE_UNHEALTHY
        if self.draining:
            return registry_pb2.WORKER_STATE_DRAINING
        return registry_pb2.WORKER_STATE_READY

    def load(self) -> registry_pb2.Load:
        counts = self._engine.counts
        return registry_pb2.Load(
            running=counts.running,
            waiting=max(0, len(self._live) - counts.running - counts.paused) + self.embedder.calls,
            paused=counts.paused,
            cache_tokens=self.model.cache_blocks * BLOCK_TOKENS,
            cache_tokens_used=counts.blocks_used * BLOCK_TOKENS,
            generated_tokens=counts.generated_tokens,
            max_running=self._max_running,
            recent_prefixes=self._prefixes.checksums,
        )

    def start(self, start: pb.Start, emit: Emit) -> Generation:
        timeline = Timeline(self.monitor, self.id, start, emit)
        try:
            self._admit(start)
        except TokenloomError as error:
            timeline.end(pb.Event(failed=failures.to_proto(error)))
            raise
        generation = Generation(start, timeline, self.model, self._engine, self._forget)
        self._live[generation] = _Timers(deadline_of(start, self._loop.time()))
        threads = self._grammar_threads if grammar_field(start.spec) else self._text_threads
        preparing = self._loop.run_in_executor(threads, self._prepare, generation)
        preparing.add_done_callback(partial(self._begin, generation))
        return generation

    def check_healthy(self) -> None:
        if self.state == registry_pb2.WORKER_STATE_UNHEALTHY:
            raise failures.unavailable("unhealthy", "the worker's engine is not running")

    def tick(self) -> None:
        self._watch_engine()
        now = self._loop.time()
        for generation, timers in list(self._live.items()):
            timers.unread_ticks = timers.unread_ticks + 1 if generation.credit <= 0 else 0
            if timers.deadline is not None and now >= timers.deadline:
                generation.fail(failures.timed_out())
            elif timers.unread_ticks * TICK_SECONDS >= self._settings.reader_timeout:
                message = f"nothing was read for {self._settings.reader_timeout:g} s"
                code = grpc.StatusCode.DEADLINE_EXCEEDED
                generation.fail(TokenloomError(code, "reader_stalled", message))
            elif self.draining and generation.prepared:
                # Offered again and again, because a replica may come up meanwhile.
                phase = timers.draining_ticks % _HANDOFF_REPEAT_TICKS
                timers.draining_ticks += 1
                if phase == 0:
                    generation.offer_handoff()
                elif phase == _HANDOFF_ANSWER_TICKS:
                    generation.finish_here()

    def close(self) -> None:
        self._fail_all(failures.unavailable("shut_down", "the worker has shut down"))
        self._engine.stop()
        for threads in (self._text_threads, self._grammar_threads):
            threads.shutdown(wait=False, cancel_futures=True)

    @property
    def _step_seconds(self) -> float:
        return self._step_ticks * TICK_SECONDS

    def _admit(self, start: pb.Start) -> None:
        self.check_healthy()
        limit = self._max_running + self._settings.max_waiting
        # A stream that has started must finish, so a resume may go past the limit, but not far.
        if len(self._live) >= (2 * limit if start.HasField("resume") else limit):
            raise failures.overloaded(f"a worker takes {limit} generations at a time")

    def _prepare(self, generation: Generation) -> Prepared | None:
        return None if generation.ended else prepare(generation.start, self.model)

    def _begin(self, generation: Generation, preparing: "asyncio.Future[Prepared | None]") -> None:
        if preparing.cancelled():
            return
        try:
            prepared = preparing.result()
        except TokenloomError as error:
            generation.fail(error)
        except Exception as error:
            generation.log.exception("could not be prepared")
            generation.fail(failures.internal(error))
        else:
            if prepared and not generation.ended:
                prepared.accepted.worker_id = self.id
                self._by_sequence[prepared.sequence] = generation
                self._prefixes.add(prefixes_of(generation.start.spec))
                generation.timeline.queued(prepared.sequence)
                self._unscheduled[prepared.sequence] = generation.timeline
                generation.begin(prepared)

    def _forget(self, generation: Generation) -> None:
        del self._live[generation]
        if generation.prepared:
            del self._by_sequence[generation.prepared.sequence]
            self._unscheduled.pop(generation.prepared.sequence, None)

    def _take_outputs(self, outputs: list[tuple[Sequence, Output]]) -> None:
        for sequence, output in outputs:
            if generation := self._by_sequence.get(sequence):
                try:
                    generation.take(output)
                except Exception as error:  # the rest of the step must still be delivered
                    generation.log.exception("could not be decoded")
                    generation.fail(failures.internal(error))
            else:
                self.embedder.take(sequence, output)

    def _take_crash(self, error: Exception) -> None:
        self._die(self.model.lost_rank() or f"the engine crashed: {type(error).__name__}: {error}")

    def _die(self, cause: str) -> None:
        self.fatal_error = self.fatal_error or cause
        self._fail_all(failures.unavailable("engine_crashed", self.fatal_error))

    def _watch_engine(self) -> None:
        if cause := self.model.lost_rank():
            self._die(cause)
        step, limit = self._engine.current_step, self._settings.stall_timeout
        self._step_ticks = self._step_ticks + 1 if step and step is self._watched_step else 0
        self._watched_step = step
        if self._step_seconds >= limit:
            message = f"the engine has not finished a step in {limit:g} s (--stall-timeout)"
            self._fail_all(failures.unavailable("engine_stalled", message))
            if self._step_seconds >= 2 * limit:  # it is not coming back; a restart might help
                self.fatal_error = message

    def _fail_all(self, error: TokenloomError) -> None:
        self.embedder.fail_all(error)
        for generation in list(self._live):
            generation.fail(error)

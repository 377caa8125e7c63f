"""One generation, whose tokens an outside engine draws in one request or in several."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from typing import Any

from tokenloom import TokenloomError
from tokenloom.internal.parameters import TABLE, value_of
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.prefixes import prefixes_of
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import KEY_ONLY_SALT
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.engine.ending import ending_at
from tokenloom_worker.engine.sequence import GuideError
from tokenloom_worker.host.timeline import Timeline
from tokenloom_worker.runtimes.pipeline.generation import PipelineGeneration
from tokenloom_worker.runtimes.pipeline.prepare import Prepared, to_sampling_params
from tokenloom_worker.runtimes.pipeline.preparing import Preparer
from tokenloom_worker.runtimes.upstream.errors import unsupported
from tokenloom_worker.runtimes.upstream.generation import Shared
from tokenloom_worker.runtimes.upstream.ids.dialect import SAMPLING, Step
from tokenloom_worker.runtimes.upstream.ids.model import IdModel
from tokenloom_worker.runtimes.upstream.ids.places import Places
from tokenloom_worker.runtimes.upstream.ids.writer import Writer

_UNREAD_SECONDS = 1  # without credit, after which the engine's request is closed


class IdGeneration(PipelineGeneration[IdModel]):
    """Its state changes only between awaits, so its task can be cancelled and started again."""

    def __init__(
        self,
        start: pb.Start,
        timeline: Timeline,
        model: IdModel,
        shared: Shared,
        preparer: Preparer,
        places: Places,
    ) -> None:
        super().__init__(start, timeline, model)
        self.sent = False  # true while it has a slot in the engine
        self.silent_ticks = 0
        self._shared, self._places = shared, places
        self._changed = asyncio.Event()  # set when `credit` or `held` changes
        self._placed_at = 0.0
        self._cached_tokens: int | None = None
        self._launch(self._prepare(preparer))

    @property
    def answering(self) -> bool:
        return self.sent and self._writer.answering

    def grant(self, tokens: int) -> None:
        self.credit += tokens
        self._changed.set()
        if self.prepared and self.credit > 0 and not self.ended:
            self._places.ask(self.prepared.sequence, self)

    def run(self) -> None:
        self.sent = self.timeline.begun = True
        self._placed_at = self._placed_at or time.monotonic()
        self._launch(self._write())

    def halt(self) -> None:
        self.sent = False
        self.silent_ticks = 0
        self._task.cancel()

    def _enter(self, prepared: Prepared) -> None:
        self._accept(0)
        self.grant(0)

    def _change(self, then: Callable[[], None]) -> None:
        assert self.prepared
        if self._latest != self.prepared.transcript.parameters:
            info, index = self._model.info, self.start.spec.choice_index
            self.prepared.sequence.params = to_sampling_params(self._latest, info, index)
            if self.sent:
                self.halt()
                self.run()
        self._changed.set()
        then()

    def _release(self) -> None:
        self._task.cancel()
        if self.prepared:
            self._places.leave(self.prepared.sequence)

    def _launch(self, work: Coroutine[Any, Any, None]) -> None:
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._take_outcome)

    def _take_outcome(self, task: asyncio.Task[None]) -> None:
        match None if task.cancelled() else task.exception():
            case TokenloomError() as error:
                self.fail(error)
            case GuideError() as error:
                message = f"the schema or grammar could not be followed to its end: {error}"
                self.fail(Reason.GRAMMAR_FAILED.error(message))
            case Exception() as error:
                self.log.error("could not be relayed", exc_info=error)
                self.fail(failures.internal(error))

    async def _prepare(self, preparer: Preparer) -> None:
        self._check_spec(self.start.spec)
        prepared = await preparer.prepare(self.start, self.owner)
        self._check_sampling(prepared.transcript.parameters)
        self._writer = Writer(self.start.spec, prepared, self._model, self._shared.health)
        self._shared.prefixes.add(prefixes_of(self.start.spec))
        self.begin(prepared)

    def _check_spec(self, spec: pb.GenerationSpec) -> None:
        if spec.logprobs.prompt:
            raise unsupported("prompt_logprobs")
        if spec.parameters.HasField("max_tokens") and not spec.parameters.max_tokens:
            raise unsupported("max_tokens", "it must be at least 1")
        asked_for = spec.cache_salt and not spec.cache_salt.startswith(KEY_ONLY_SALT)
        if asked_for and "cache_salt" not in self._model.engine.fields:
            raise unsupported("cache_salt")

    def _check_sampling(self, given: pb.Parameters) -> None:
        for name in SAMPLING:
            asked_for = value_of(given, name) != TABLE[name].neutral
            if asked_for and not self._model.dialect.honours(name):
                raise unsupported(name)

    async def _write(self) -> None:
        prepared = self.prepared
        assert prepared
        sequence, transcript = prepared.sequence, prepared.transcript
        async with aclosing(self._writer.tokens(self._on_step)) as tokens:
            async for token_id, logprob in tokens:
                if (self.held or self.credit <= 0) and not await self._await_credit():
                    self.sent = False
                    self._places.leave(sequence)
                    return
                if transcript.tokens == len(self.start.resume.token_ids):
                    self.timeline.scheduled(self._cached_tokens or 0, self._placed_at)
                self._writer.advance(token_id)
                ending = ending_at(token_id, transcript.tokens + 1, sequence.params)
                self._shared.generated_tokens += 1
                self._deliver(token_id, ending, logprob)
                if self.ended:
                    return

    async def _await_credit(self) -> bool:
        """False if the reader is so slow that another generation should have the slot."""
        while self.held or self.credit <= 0:
            self._changed.clear()
            try:
                # Python 3.11's wait_for can swallow a cancellation, and two tasks would then write.
                async with asyncio.timeout(_UNREAD_SECONDS):
                    await self._changed.wait()
            except TimeoutError:
                if self.credit <= 0:
                    return False
        return True

    def _on_step(self, step: Step) -> None:
        self.silent_ticks = 0
        if self._cached_tokens is None and self._writer.requests == 1:
            self._cached_tokens = step.cached_tokens
            if self.prepared and not self.start.HasField("resume"):
                most = self.prepared.sequence.prompt_tokens
                self.prepared.accepted.cached_tokens = min(step.cached_tokens or 0, most)

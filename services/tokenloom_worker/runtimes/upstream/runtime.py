"""The runtime in front of an upstream: places, load, and what to do when the upstream is silent."""

import asyncio
from collections.abc import Awaitable
from typing import TYPE_CHECKING, TypeVar

from tokenloom import TokenloomError
from tokenloom.internal.images import count_images, images_of
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.prefixes import RecentPrefixes
from tokenloom.internal.rpc import failures
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1 import model_pb2, registry_pb2
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse
from tokenloom_worker.host.runtime import REPORTED_PREFIXES, TICK_SECONDS, BaseGeneration
from tokenloom_worker.host.timeline import Timeline
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.embeddings import embed
from tokenloom_worker.runtimes.upstream.errors import unsupported
from tokenloom_worker.runtimes.upstream.generation import Shared, UpstreamGeneration
from tokenloom_worker.runtimes.upstream.health import Health
from tokenloom_worker.runtimes.upstream.ids.choice import TokenizerChoice
from tokenloom_worker.runtimes.upstream.ids.places import Places
from tokenloom_worker.runtimes.upstream.reranking import rerank
from tokenloom_worker.settings import GPU_MAX_RUNNING, WorkerSettings

if TYPE_CHECKING:
    from tokenloom_worker.runtimes.pipeline.tokenizing import Tokenizing
    from tokenloom_worker.runtimes.upstream.ids.generation import IdGeneration

_Reply = TypeVar("_Reply")


class UpstreamRuntime:
    fatal_error = ""  # an upstream may always come back

    def __init__(
        self,
        connection: Connection,
        upstream: Upstream,
        settings: WorkerSettings,
        choice: TokenizerChoice,
    ) -> None:
        self._choice = choice
        self.max_running = settings.max_running or upstream.slots or GPU_MAX_RUNNING
        self._connection = connection
        self._stall_seconds = settings.stall_timeout
        self._live: dict[UpstreamGeneration | IdGeneration, None] = {}
        self._health = Health(
            connection, upstream, settings, choice, self._take_fault, self._is_busy
        )
        places = asyncio.Semaphore(self.max_running)
        self._shared = Shared(connection, self._health, places, RecentPrefixes(REPORTED_PREFIXES))
        self._id_places = Places(self.max_running)
        self._watching = asyncio.create_task(self._health.watch())
        self._chunks_at_last_tick = 0

    @property
    def info(self) -> model_pb2.Model:
        return ids.model.info if (ids := self._choice.chosen) else self._health.upstream.info

    @property
    def why_unhealthy(self) -> str:
        return self._health.why_unhealthy

    def generate(self, start: pb.Start, timeline: Timeline) -> BaseGeneration:
        generation: UpstreamGeneration | IdGeneration
        if not (ids := self._choice.chosen):
            generation = UpstreamGeneration(start, timeline, self._shared)
        elif count_images(start.spec.chat):
            generation = UpstreamGeneration(start, timeline, self._shared, ids.model.info)
        else:
            generation = ids.generate(start, timeline, self._shared, self._id_places)
        generation.add_end_callback(self._live.pop)
        self._live[generation] = None
        return generation

    async def embed(self, request: EmbedRequest) -> EmbedResponse:
        return await self._unless_stalled(embed(request, self._connection, self._health.upstream))

    async def score(self, request: ScoreRequest) -> ScoreResponse:
        return await self._unless_stalled(rerank(request, self._connection, self._health.upstream))

    async def tokenize(self, request: model_pb2.TokenizeRequest) -> model_pb2.TokenizeResponse:
        for field, _ in images_of(request.chat):
            raise unsupported(field, "only that server can count an image's tokens")
        return await self._tokenizing().encode(request)

    async def detokenize(self, request: model_pb2.DetokenizeRequest) -> str:
        return await self._tokenizing().decode(request)

    def load(self) -> registry_pb2.Load:
        sent = [generation for generation in self._live if generation.sent]
        return registry_pb2.Load(
            running=sum(generation.credit > 0 for generation in sent),
            paused=sum(generation.credit <= 0 for generation in self._live),
            generated_tokens=self._shared.generated_tokens,
            recent_prefixes=self._shared.prefixes.checksums,
        )

    def tick(self) -> None:
        if self._watching.done():
            self._watching.result()  # a bug, which must not leave the worker blind
        busy = self._health.chunks != self._chunks_at_last_tick
        self._chunks_at_last_tick = self._health.chunks
        for generation in [g for g in self._live if g.sent]:
            # A request with no token yet may be in the upstream's queue, behind streams that move.
            excused = generation.credit <= 0 or (busy and not generation.answering)
            generation.silent_ticks = 0 if excused else generation.silent_ticks + 1
            if generation.silent_ticks * TICK_SECONDS >= self._stall_seconds:
                generation.fail(self._stalled())
                self._health.note_failure()

    def close(self, error: TokenloomError) -> None:
        self._watching.cancel()
        self._shared.image_threads.close()
        if self._choice.chosen:
            self._choice.chosen.close()

    def _is_busy(self) -> bool:
        return any(generation.sent for generation in self._live)

    def _take_fault(self, frozen: bool) -> None:
        """A sent request fails only if the upstream is frozen: a leaving server may yet finish."""
        for generation in [g for g in self._live if frozen or not g.sent]:
            generation.fail(Reason.UNHEALTHY.error(self.why_unhealthy))

    async def _unless_stalled(self, call: Awaitable[_Reply]) -> _Reply:
        try:
            async with asyncio.timeout(self._stall_seconds):
                return await call
        except TimeoutError:
            raise self._stalled() from None

    def _stalled(self) -> TokenloomError:
        seconds = self._stall_seconds
        message = f"{self._connection.name} sent nothing for {seconds:g} s (--stall-timeout)"
        return Reason.UPSTREAM_STALLED.error(message)

    def _tokenizing(self) -> "Tokenizing":
        if self._choice.chosen:
            return self._choice.chosen.tokenizing
        problem = (
            f"{self.info.names[0]} cannot tokenize or detokenize: an upstream server runs it, "
            "and its worker has no --tokenizer"
        )
        raise failures.invalid("model", problem, Reason.UNSUPPORTED_OPERATION)

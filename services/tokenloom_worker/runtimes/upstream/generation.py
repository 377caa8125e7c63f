"""One generation, as one streamed request to the upstream."""

import asyncio
import copy
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import aiohttp

from tokenloom import TokenloomError
from tokenloom.internal.images import count_images
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.prefixes import RecentPrefixes, prefixes_of
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import is_resumed
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import Model
from tokenloom_service.sse import DONE, NotAStream, StreamError, read_events
from tokenloom_service.telemetry.monitor import tokens_in
from tokenloom_worker.host.runtime import BaseGeneration
from tokenloom_worker.host.threads import FairPool, Ticket
from tokenloom_worker.host.timeline import Timeline
from tokenloom_worker.runtimes.upstream.connection import Connection, parse
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.engines import OLLAMA
from tokenloom_worker.runtimes.upstream.errors import Refusal, unsupported
from tokenloom_worker.runtimes.upstream.health import Health
from tokenloom_worker.runtimes.upstream.translation import continuation, images, ollama, retries
from tokenloom_worker.runtimes.upstream.translation.answer import Answer, Ending
from tokenloom_worker.runtimes.upstream.translation.replies import Chunk
from tokenloom_worker.runtimes.upstream.translation.requests import Request, build_request

# Only the upstream can tell whether a request is valid, so Accepted waits for the first token.
# A refusal then keeps its HTTP status. The wait is short, since no ping reaches a caller meanwhile.
_VERDICT_SECONDS, _VERDICT_AFTER_HEADERS_SECONDS = 2.0, 0.25
_USAGE_SECONDS = 3  # after the finish reason
_MAX_LINE_BYTES = 2**24


@dataclass
class Shared:
    """What a runtime's generations have in common."""

    connection: Connection
    health: Health
    places: asyncio.Semaphore
    prefixes: RecentPrefixes
    generated_tokens: int = 0
    image_threads: FairPool = field(default_factory=lambda: FairPool("images"))


class UpstreamGeneration(BaseGeneration):
    def __init__(
        self, start: pb.Start, timeline: Timeline, shared: Shared, listed_as: Model | None = None
    ) -> None:
        """`listed_as` is the model of a worker that exchanges token ids for its other chats."""
        super().__init__(start, timeline)
        self._listed_as = listed_as
        self._held_updates: list[pb.Updated] | None = []  # None once the request has been built
        self.sent = False  # the upstream has the request
        self.answering = False
        self.silent_ticks = 0
        self._shared = shared
        self._accepted: pb.Accepted | None = None  # None again once emitted
        self._has_place = False
        self._tokens = start.resume.delivered.usage.completion_tokens
        self._granted = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._run())

    def grant(self, tokens: int) -> None:
        self.credit += tokens
        self._granted.set()

    def update(self, update: pb.Update) -> None:
        updated = pb.Updated(
            position=self._tokens, refusal=failures.to_proto(unsupported("update"))
        )
        if self._held_updates is None:
            self._loop.call_soon(self._answer_update, updated)
        else:
            self._held_updates.append(updated)

    def offer_handoff(self) -> bool:
        return False  # resuming from text is inexact, so it is kept for a worker that is lost

    def finish_here(self) -> None:
        """There is no offer to take back."""

    def _answer_update(self, updated: pb.Updated) -> None:
        if not self.ended:
            self._accept()
            self._emit(pb.Event(updated=updated))

    def _release(self) -> None:
        self._accepted = None
        self._task.cancel()
        self._give_up_place()

    def _give_up_place(self) -> None:
        if self._has_place:
            self._has_place = False
            self._shared.places.release()

    async def _run(self) -> None:
        try:
            request = await self._build()
            self._accepted = request.accepted
            self._accepted.worker_id = self.timeline.worker_id
            for updated in self._held_updates or ():
                self._loop.call_soon(self._answer_update, updated)
            self._held_updates = None
            self._loop.call_later(_VERDICT_SECONDS, self._accept)
            self._shared.prefixes.add(prefixes_of(self.start.spec))
            self.timeline.queued(prompt_tokens=0)
            await self._shared.places.acquire()
            self.sent = self._has_place = True
            self.timeline.scheduled(cached_tokens=0, at=time.monotonic())
            held_back, finished = await self._ask_in_a_form_that_it_takes(request)
            for delta in held_back:
                await self._send(delta)
        except TokenloomError as error:
            if error.retryable:
                self.log.warning("failed: %s", error)
                self._shared.health.doubt()
            self.fail(error)
        except Exception as error:
            self.log.exception("could not be relayed")
            self.fail(failures.internal(error))
        else:
            self._shared.generated_tokens += max(0, finished.usage.completion_tokens - self._tokens)
            self._end(pb.Event(finished=finished))

    async def _build(self) -> Request:
        upstream = self._shared.health.upstream
        if not count_images(self.start.spec.chat):
            return build_request(self.start, upstream)
        ticket = Ticket(self.owner, self.start.ByteSize(), self.priority, is_resumed(self.start))
        build = partial(_with_images, self.start, upstream, self._listed_as)
        return await self._shared.image_threads.run(ticket, build)

    async def _ask_in_a_form_that_it_takes(self, request: Request) -> Ending:
        delivered, resolved = request.delivered, request.accepted.parameters
        if delivered and (end := continuation.reached_end(self.start, resolved, request.engine)):
            return [pb.Delta(last=True)], end
        while True:
            try:
                return await self._ask(request)
            except TokenloomError as error:
                if self.answering:
                    raise
                if retries.rewrite(request, error):
                    continue
                if delivered and error.reason == Reason.CONTEXT_LENGTH_EXCEEDED:
                    return [pb.Delta(last=True)], continuation.ended_as_delivered(delivered)
                if delivered and error.reason == Reason.UPSTREAM_REFUSED:  # not the caller's fault
                    raise failures.broke_off(error) from None
                raise

    async def _ask(self, request: Request) -> Ending:
        answer, native = Answer(request), request.engine is OLLAMA
        route, body = ollama.own_request(request.body) if native else (request.route, request.body)
        async with self._shared.connection.open(route, body) as content:
            self._loop.call_later(_VERDICT_AFTER_HEADERS_SECONDS, self._accept)
            async with aclosing(_lines(content) if native else _events(content)) as events:
                async for event in events:
                    if event == DONE:
                        return answer.end()
                    for delta in answer.take(self._read(event, native)):
                        await self._send(delta, answer.usage_so_far())
                    if answer.stop is not None:
                        return answer.end()
                    if answer.their_reason:
                        break
                return answer.end() if native else await self._after_the_finish(answer, events)

    async def _after_the_finish(self, answer: Answer, events: AsyncIterator[str]) -> Ending:
        """Only the usage is still to come, so losing the connection loses no part of the answer."""
        late: list[pb.Delta] = []
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_USAGE_SECONDS):
                while (event := await anext(events, DONE)) != DONE:
                    late += answer.take(self._read(event))
        held_back, finished = answer.end()
        return late + held_back, finished

    def _read(self, event: str, from_ollama: bool = False) -> Chunk:
        chunk = parse(ollama.Line, event).chunk() if from_ollama else parse(Chunk, event)
        if chunk.is_error:
            raise Refusal(event)
        if chunk.choices:  # anything else may be a keep-alive, which a wedged engine sends too
            self._shared.health.chunks += 1
            self.silent_ticks = 0
        return chunk

    async def _send(self, delta: pb.Delta, usage_so_far: pb.Usage | None = None) -> None:
        """While this waits nothing is read, so TCP holds the upstream back."""
        self.answering = True
        self._accept()
        while self.credit <= 0:
            # The engine runs ahead into buffers and frees its slot, so let another request in.
            self._give_up_place()
            self._granted.clear()
            await self._granted.wait()
        self.credit -= 1
        self._tokens += (tokens := tokens_in(delta))
        self._shared.generated_tokens += tokens
        self._emit(pb.Event(delta=delta, usage_so_far=usage_so_far))

    def _accept(self) -> None:
        if accepted := self._accepted:
            self._accepted = None
            self._emit(pb.Event(accepted=accepted))


def _with_images(start: pb.Start, upstream: Upstream, listed_as: Model | None) -> Request:
    start, ignored = images.with_plain_images(start), []
    if listed_as:
        info = copy.deepcopy(upstream.info)
        info.model_fingerprint = listed_as.model_fingerprint  # by which a replica is found
        upstream = replace(upstream, info=info)
        # The listing offers priorities, so keys and batches set them unasked.
        ignored, start.spec.priority = ["priority"] if start.spec.priority else [], 0
    request = build_request(start, upstream)
    request.accepted.ignored.extend(ignored)
    return request


async def _lines(content: aiohttp.StreamReader) -> AsyncGenerator[str]:
    """aiohttp's own readline fails on a line as long as a large tool call."""
    unfinished = b""
    async for data in content.iter_any():
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in filter(bytes.strip, lines):
            yield line.decode(errors="replace")
        if len(unfinished) > _MAX_LINE_BYTES:
            raise Refusal(f"it sent a line of more than {_MAX_LINE_BYTES} bytes")
    if unfinished.strip():
        yield unfinished.decode(errors="replace")


async def _events(content: aiohttp.StreamReader) -> AsyncGenerator[str]:
    try:
        async with aclosing(read_events(content.iter_any())) as events:
            async for event in events:
                yield event
    except NotAStream as reply:  # some servers answer whole, whatever `stream` says
        yield reply.body
    except StreamError as error:
        raise Refusal(str(error)) from None

"""Reads a background response from the store, as if the mesh were generating it now."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress

from tokenloom import TokenloomError
from tokenloom.internal.mesh.loop_calls import LoopCalls
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import current_caller
from tokenloom.internal.rpc.transport import credit_cost
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.store_pb2 import FollowResponseRequest, FollowResponseResponse
from tokenloom.v1.store_pb2_grpc import StoreServiceStub
from tokenloom_gateway.dialects.common.dialect import RouteContext
from tokenloom_gateway.store.client import PATIENCE_SECONDS, StoreClient

log = logging.getLogger(__name__)


async def pages_of(
    store: StoreClient, response_id: str, wait: bool
) -> AsyncGenerator[FollowResponseResponse]:
    """Pages of events, also across a store's restart. An empty page is a heartbeat."""
    request = FollowResponseRequest(owner=current_caller.get(), id=response_id, wait=wait)
    patience = store.stream_patience if wait else PATIENCE_SECONDS
    replies = store.stream(lambda c: StoreServiceStub(c).FollowResponse, request, patience)
    async with aclosing(replies):
        async for page in replies:
            request.skipped_pages += bool(page.events)
            yield page


class Follower:
    """The Source of one generation, and its Handle. `cancel` leaves the response running.

    Without `wait`, a response that has not ended breaks off where it is now, and `is_behind`
    tells that from a failure.
    """

    def __init__(
        self,
        context: RouteContext,
        response_id: Callable[[], str],
        wait: bool,
        create: Callable[[pb.Start], Awaitable[None]] | None = None,
    ) -> None:
        self.ended_at = 0  # set before the last event, if that event is the response's own
        self.is_behind = False
        self._context, self._response_id, self._wait = context, response_id, wait
        self._create = create
        self._loop = asyncio.get_running_loop()
        self._credit, self._granted = 0, asyncio.Event()

    def start(self, start: pb.Start, emit: Callable[[pb.Event], object]) -> "Follower":
        self._credit, self._emit = start.window, emit
        self._task = self._loop.create_task(self._run(start))
        self._context.mesh.on_close.add(self._fail)
        self._task.add_done_callback(lambda _: self._context.mesh.on_close.discard(self._fail))
        return self

    def calls_into(self, loop: asyncio.AbstractEventLoop) -> LoopCalls:
        return self._context.mesh.calls_into(loop)

    def grant(self, tokens: int) -> None:
        self._credit += tokens
        self._granted.set()

    def update(self, update: pb.Update) -> None:
        raise Reason.UNSUPPORTED_OPERATION.error("a background response cannot be updated")

    def cancel(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._task.cancel)

    def _fail(self, error: TokenloomError) -> None:
        self._task.cancel()
        self._emit(pb.Event(failed=failures.to_proto(error)))

    async def _run(self, start: pb.Start) -> None:
        try:
            if self._create:
                await self._create(start)
            await self._relay()
        except TokenloomError as error:
            self._fail(error)
        except Exception as error:  # or the reader would wait for ever
            log.exception("following a response failed")
            self._fail(failures.internal(error))

    async def _relay(self) -> None:
        announced = False
        pages = pages_of(self._context.store, self._response_id(), self._wait)
        async with aclosing(pages):
            async for page in pages:
                if not announced:
                    announced = True
                    self._announce(page)
                for event in page.events:
                    if event.HasField("delta"):
                        await self._spend(credit_cost(event.delta))
                        self._emit(event)
                    elif not event.HasField("accepted"):
                        self.ended_at = page.ended_at
                        self._emit(event)
                        return
        if not announced:
            self._announce(FollowResponseResponse())
        self.is_behind = True
        self._fail(failures.cancelled())

    def _announce(self, first: FollowResponseResponse) -> None:
        """Emits Accepted even for a queued response, so that the caller learns its id at once."""
        accepted = first.events[0].accepted if first.events else pb.Accepted()
        event = pb.Event(accepted=accepted)
        # A resumed stream's checksum must not depend on whether the response was still queued.
        event.accepted.ClearField("prompt_token_ids")
        event.accepted.ClearField("model_fingerprint")
        self._emit(event)

    async def _spend(self, tokens: int) -> None:
        while self._credit <= 0:
            self._granted.clear()
            await self._granted.wait()
        self._credit -= tokens

"""Hands a generation to the store, and words what the store has of it."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.resuming.resumption import Resumption
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import current_caller
from tokenloom.v1.generate_pb2 import Event, Start
from tokenloom.v1.model_pb2 import Model
from tokenloom.v1.store_pb2 import PutResponseRequest, StoredResponse
from tokenloom.v1.store_pb2_grpc import StoreServiceStub
from tokenloom_gateway.dialects.common.choices import Choices, Starts
from tokenloom_gateway.dialects.common.dialect import RouteContext
from tokenloom_gateway.dialects.common.generating import respond, start_chat
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.dialects.responses.replies import ResponsesReply
from tokenloom_gateway.dialects.responses.requests import ResponsesBody
from tokenloom_gateway.dialects.responses.stored import ids
from tokenloom_gateway.dialects.responses.stored.following import Follower, pages_of
from tokenloom_gateway.limits import json_input
from tokenloom_gateway.limits.json_output import json_response
from tokenloom_gateway.limits.lanes import LANES
from tokenloom_gateway.request_state import state_of
from tokenloom_gateway.store.client import StoreClient

_meters: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly


class BackgroundReply(ResponsesReply):
    """The same events under the same numbers, whenever and wherever it is read."""

    OPENING = (("created", "queued"), ("queued", "queued"), ("in_progress", "in_progress"))

    def __init__(
        self, choices: Choices, body: ResponsesBody, key: str, created_at: int, follower: Follower
    ) -> None:
        super().__init__(choices, body, key, created_at)
        self._head["store"] = self._head["background"] = True
        self._follower = follower

    @classmethod
    async def of(
        cls,
        context: RouteContext,
        stored: StoredResponse,
        wait: bool,
        resumption: Resumption | None = None,
    ) -> "BackgroundReply":
        def parse() -> ResponsesBody:
            return bodies.validate(ResponsesBody, json_input.loads(stored.request))

        body = await LANES.run(len(stored.request), parse)
        follower = Follower(context, lambda: stored.id, wait)
        choices = await Choices.start(follower, Starts([Start()]), 1, wait, resumption)
        return cls(choices, body, ids.key_of(stored.id), stored.created_at, follower)

    def queued(self) -> Json:
        return self._unfinished("queued")

    async def so_far(self) -> Json:
        try:
            return dict(await self.whole())
        except TokenloomError as error:
            if self._follower.ended_at:
                return self._broken(error)
            if not self._follower.is_behind:
                raise
        has_begun = self._generation.accepted.ByteSize()
        return self._unfinished("in_progress" if has_begun else "queued", "in_progress")

    async def events_after(self, number: int) -> AsyncGenerator[bytes]:
        self._first_sent = number + 1
        async with aclosing(self.events()) as events:
            async for piece in events:
                if piece:
                    yield piece

    def _now(self) -> int:
        return self._follower.ended_at

    def _broken(self, error: TokenloomError) -> Json:
        if error.reason == Reason.CANCELLED:
            return self._unfinished("cancelled")
        return super()._broken(error)

    def _failure_events(self, error: TokenloomError) -> Iterator[bytes]:
        if not self._follower.ended_at:  # only this reading of it has failed
            # The error repeats the reader's last number, so `starting_after` it skips no event.
            last = max(next(self._numbers), self._first_sent) - 1
            self._numbers, self._first_sent = itertools.count(last), 0
            yield self._error_event(error)
        elif error.reason == Reason.CANCELLED:  # OpenAI's API has no event of that name
            yield from self._long_event("response.incomplete", response=self._broken(error))
        else:
            yield from super()._failure_events(error)


async def create(
    request: Request, context: RouteContext, body: ResponsesBody, saved: bytes, model: Model
) -> Response:
    """`saved` is the request as the store keeps it."""
    state = state_of(request)

    async def hand_over(given: Start) -> None:
        # Only what outlives this request: not its window, nor its place in a resumable stream.
        job = Start(spec=given.spec, request_id=given.request_id)
        job.lenient_schema = given.lenient_schema
        if given.HasField("timeout"):
            job.timeout.CopyFrom(given.timeout)
        id_ = ids.response_id(state.reply_key)
        response = StoredResponse(id=id_, created_at=state.created_at, request=saved)
        charge = context.mesh.admit_elsewhere(job, model)
        put = PutResponseRequest(owner=current_caller.get(), response=response, start=job)
        # A caller that leaves now may have made a response, which its key must pay for.
        handing = asyncio.create_task(
            context.store.call(lambda channel: StoreServiceStub(channel).PutResponse, put)
        )
        if charge:
            _meters.add(meter := asyncio.create_task(_meter(context.store, handing, id_, charge)))
            meter.add_done_callback(_meters.discard)
        await (asyncio.shield(handing) if charge else handing)

    follower = Follower(context, lambda: ids.response_id(state.reply_key), body.stream, hand_over)
    choices = await start_chat(request, follower, body, body.turns)
    reply = BackgroundReply(choices, body, state.reply_key, state.created_at, follower)
    if body.stream:
        return await respond(request, context, body, reply)
    choices.cancel()
    return await json_response(reply.queued())


async def _meter(
    store: StoreClient, handing: asyncio.Task[object], id_: str, charge: Callable[[Event], None]
) -> None:
    """A key's limits are each gateway's own, so the gateway that admitted a response counts it."""
    last = Event(failed=failures.to_proto(failures.cancelled()))
    try:
        await handing
        async with aclosing(pages_of(store, id_, wait=True)) as pages:
            async for page in pages:
                events = page.events[:]
                if page.ended_at:
                    last = events.pop()
                for event in events:
                    charge(event)
    except TokenloomError as error:
        last = Event(failed=failures.to_proto(error))
    finally:
        charge(last)

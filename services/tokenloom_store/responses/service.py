"""StoreService."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress

import sqlalchemy as sa

from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.failures import Context, reports_failures
from tokenloom.internal.rpc.transport import HEARTBEAT_SECONDS
from tokenloom.v1 import store_pb2 as pb
from tokenloom.v1.generate_pb2 import Event
from tokenloom.v1.store_pb2_grpc import StoreServiceServicer
from tokenloom_store.database.database import Database
from tokenloom_store.responses import leases, queries
from tokenloom_store.responses.runner import ResponseRunner


class StoreService(StoreServiceServicer):
    def __init__(self, database: Database, runner: ResponseRunner) -> None:
        self._database, self._runner = database, runner

    async def PutResponse(
        self, request: pb.PutResponseRequest, context: Context
    ) -> pb.PutResponseResponse:
        database, owner, response = self._database, request.owner, request.response
        async with reports_failures(context):
            if not request.HasField("start"):
                try:
                    await database.write(queries.insert, owner, response, database.expiry())
                except sa.exc.IntegrityError:  # the call is a repeat, or its stream was resumed
                    await database.write(queries.replace_reply, owner, response)
            elif not await database.read(queries.exists, owner, response.id):
                with suppress(sa.exc.IntegrityError):  # the call is a repeat
                    await self._runner.create(owner, response, request.start)
        return pb.PutResponseResponse()

    async def GetResponse(
        self, request: pb.GetResponseRequest, context: Context
    ) -> pb.GetResponseResponse:
        async with reports_failures(context):
            response = await self._database.read(
                queries.get, request.owner, request.id, request.reply_only
            )
        return pb.GetResponseResponse(response=response)

    async def FollowResponse(
        self, request: pb.FollowResponseRequest, context: Context
    ) -> AsyncIterator[pb.FollowResponseResponse]:
        owner, id_, sent = request.owner, request.id, request.skipped_pages
        async with reports_failures(context):
            while True:
                pages = await self._database.read(queries.pages_after, owner, id_, sent)
                for page in map(pb.FollowResponseResponse.FromString, pages):
                    yield page
                    if page.ended_at:
                        return
                sent += len(pages)
                if not (pages or request.wait):
                    return
                if not pages:
                    yield pb.FollowResponseResponse()
                    await self._runner.await_more_than(id_, sent, HEARTBEAT_SECONDS)

    async def CancelResponse(
        self, request: pb.CancelResponseRequest, context: Context
    ) -> pb.CancelResponseResponse:
        cancelled = Event(failed=failures.to_proto(failures.cancelled()))
        page = pb.FollowResponseResponse(events=[cancelled], ended_at=int(time.time()))
        async with reports_failures(context):
            expires_at = self._database.expiry()
            await self._database.write(leases.end, request.owner, request.id, page, expires_at)
        self._runner.stop(request.id)
        return pb.CancelResponseResponse()

    async def DeleteResponse(
        self, request: pb.DeleteResponseRequest, context: Context
    ) -> pb.DeleteResponseResponse:
        async with reports_failures(context):
            await self._database.write(queries.delete, request.owner, request.id)
        self._runner.stop(request.id)
        return pb.DeleteResponseResponse()

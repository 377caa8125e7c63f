"""BatchService."""

import asyncio
from contextlib import suppress

import grpc
import sqlalchemy as sa

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import Context, reports_failures
from tokenloom.internal.rpc.transport import HEARTBEAT_SECONDS
from tokenloom.v1 import batch_pb2 as pb
from tokenloom.v1.batch_pb2_grpc import BatchServiceServicer
from tokenloom_service.batches import SILENCE_SECONDS
from tokenloom_store.batches import queries
from tokenloom_store.batches.dispatcher import Gateway
from tokenloom_store.batches.runner import BatchRunner
from tokenloom_store.database.database import Database
from tokenloom_store.files.queries import seconds_to_keep

_CATCH_UP_SECONDS = 0.05


class BatchService(BatchServiceServicer):
    def __init__(self, database: Database, runner: BatchRunner) -> None:
        self._database, self._runner, self._dispatcher = database, runner, runner.dispatcher

    async def CreateBatch(
        self, request: pb.CreateBatchRequest, context: Context
    ) -> pb.CreateBatchResponse:
        async with reports_failures(context):
            field = "output_expires_after.seconds"
            seconds_to_keep(request.spec.keep_seconds, self._database.retention_seconds, field)
            with suppress(sa.exc.IntegrityError):  # a repeat of this call was quicker
                await self._database.write(queries.create, request.owner, request.id, request.spec)
        self._runner.search_now()
        return pb.CreateBatchResponse(batch=pb.Batch(id=request.id, spec=request.spec))

    async def GetBatch(self, request: pb.GetBatchRequest, context: Context) -> pb.GetBatchResponse:
        async with reports_failures(context):
            batch = await self._database.read(queries.get, request.owner, request.id)
        return pb.GetBatchResponse(batch=batch)

    async def ListBatches(
        self, request: pb.ListBatchesRequest, context: Context
    ) -> pb.ListBatchesResponse:
        async with reports_failures(context):
            return await self._database.read(queries.page, request)

    async def CancelBatch(
        self, request: pb.CancelBatchRequest, context: Context
    ) -> pb.CancelBatchResponse:
        async with reports_failures(context):
            batch = await self._database.write(queries.cancel, request.owner, request.id)
        self._runner.search_now()
        return pb.CancelBatchResponse(batch=batch)

    async def AnswerLines(self, requests: object, context: Context) -> None:  # type: ignore[override]
        self._dispatcher.gateways.append(gateway := Gateway())
        writing = asyncio.create_task(_keep_writing(gateway, context))
        try:
            async with reports_failures(context):
                await self._keep_reading(gateway, context)
        finally:
            writing.cancel()
            self._dispatcher.detach(gateway)

    async def _keep_reading(self, gateway: Gateway, context: Context) -> None:
        while not self._runner.is_cut_off:
            if self._dispatcher.is_behind:  # the answers wait in the gateway
                await asyncio.sleep(_CATCH_UP_SECONDS)
                continue
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    message = await context.read()
            except TimeoutError:
                return
            if message is grpc.aio.EOF:
                return
            if message.HasField("offer"):
                gateway.take_offer(message.offer)
                self._runner.search_now()
            for answer in message.answers:
                self._dispatcher.take_answer(gateway, answer)
            self._dispatcher.dispatch()
        raise Reason.DATABASE_UNAVAILABLE.error("the store cannot use its database")


async def _keep_writing(gateway: Gateway, context: Context) -> None:
    # A write fails only when the stream has ended, which its reader finds too.
    with suppress(grpc.aio.BaseError):
        while True:
            await context.write(gateway.next_message())
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await gateway.has_news.wait()

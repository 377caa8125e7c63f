"""The worker's unary RPCs."""

import asyncio
from collections.abc import Callable

from tokenloom._rpc import failures
from tokenloom._rpc.failures import Context, reports_failures
from tokenloom.v1 import model_pb2 as pb
from tokenloom.v1.model_pb2_grpc import ModelServiceServicer
from tokenloom.v1.worker_pb2 import DrainRequest, DrainResponse
from tokenloom.v1.worker_pb2_grpc import WorkerServiceServicer
from tokenloom_worker.serving.worker import Worker


class WorkerServices(ModelServiceServicer, WorkerServiceServicer):
    def __init__(self, worker: Worker, drain: Callable[[], None]) -> None:
        self._worker = worker
        self._model = worker.model
        self._drain = drain

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=[self._model.info])

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with reports_failures(context):
            self._model.check_name(request.model)
            return pb.DescribeResponse(model=self._model.info)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with reports_failures(context):
            self._model.check_name(request.model)
            failures.check_size(request.ByteSize())
            loop, threads = asyncio.get_running_loop(), self._worker.text_threads
            token_ids = await loop.run_in_executor(threads, self._model.encode, request)
            return pb.TokenizeResponse(token_ids=token_ids)

    async def Drain(self, request: DrainRequest, context: Context) -> DrainResponse:
        self._drain()
        return DrainResponse(generations=self._worker.generations)

"""The mesh's gRPC services on the gateway's own port."""

import asyncio
from collections.abc import AsyncIterator

from tokenloom.internal.mesh.mesh import CallHandle
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.failures import Context, reports_failures
from tokenloom.v1 import (
    embed_pb2,
    embed_pb2_grpc,
    generate_pb2,
    generate_pb2_grpc,
    model_pb2,
    model_pb2_grpc,
    registry_pb2,
    registry_pb2_grpc,
)
from tokenloom_gateway.keys.mesh import KeyedMesh
from tokenloom_service.rpc.generate_service import GenerateService
from tokenloom_service.rpc.server import RpcServer
from tokenloom_service.rpc.session import Emit
from tokenloom_service.rpc.snapshots import SnapshotFeed
from tokenloom_service.telemetry.monitor import Monitor


class FrontDoor(
    embed_pb2_grpc.EmbedServiceServicer,
    model_pb2_grpc.ModelServiceServicer,
    registry_pb2_grpc.RegistryServiceServicer,
):
    def __init__(self, mesh: KeyedMesh, monitor: Monitor) -> None:
        self._mesh = mesh
        self._monitor = monitor
        self._loop = asyncio.get_running_loop()
        self.generate = GenerateService(self._start, paced=True)
        self.feed = SnapshotFeed(self._snapshot)
        mesh.on_change = lambda: self._loop.call_soon_threadsafe(self.feed.changed)

    async def open_on(self, server: RpcServer) -> None:
        generate_pb2_grpc.add_GenerateServiceServicer_to_server(self.generate, server.grpc)
        model_pb2_grpc.add_ModelServiceServicer_to_server(self, server.grpc)
        registry_pb2_grpc.add_RegistryServiceServicer_to_server(self, server.grpc)
        embed_pb2_grpc.add_EmbedServiceServicer_to_server(self, server.grpc)
        protos = (embed_pb2, generate_pb2, model_pb2, registry_pb2)
        await server.start([proto.DESCRIPTOR for proto in protos], healthy=False)

    async def ListModels(
        self, request: model_pb2.ListModelsRequest, context: Context
    ) -> model_pb2.ListModelsResponse:
        async with reports_failures(context):
            return model_pb2.ListModelsResponse(models=await asyncio.to_thread(self._mesh.models))

    async def Describe(
        self, request: model_pb2.DescribeRequest, context: Context
    ) -> model_pb2.DescribeResponse:
        async with reports_failures(context):
            model = await asyncio.to_thread(self._mesh.describe, request.model)
            return model_pb2.DescribeResponse(model=model)

    async def Tokenize(
        self, request: model_pb2.TokenizeRequest, context: Context
    ) -> model_pb2.TokenizeResponse:
        async with self._monitor.unary("Tokenize", context):
            return await self._mesh.awaiting(self._mesh.tokenize, request)

    async def Detokenize(
        self, request: model_pb2.DetokenizeRequest, context: Context
    ) -> model_pb2.DetokenizeResponse:
        async with self._monitor.unary("Detokenize", context):
            return await self._mesh.awaiting(self._mesh.detokenize, request)

    async def Embed(
        self, request: embed_pb2.EmbedRequest, context: Context
    ) -> embed_pb2.EmbedResponse:
        async with self._monitor.unary("Embed", context):
            return await self._mesh.awaiting(self._mesh.embed, request)

    async def Score(
        self, request: embed_pb2.ScoreRequest, context: Context
    ) -> embed_pb2.ScoreResponse:
        async with self._monitor.unary("Score", context):
            return await self._mesh.awaiting(self._mesh.score, request)

    async def Watch(
        self, request: registry_pb2.WatchRequest, context: Context
    ) -> AsyncIterator[registry_pb2.WatchResponse]:
        async with reports_failures(context):
            async for snapshot in self.feed.watch():
                yield self._mesh.visible(snapshot)

    async def Lease(self, request_iterator: object, context: Context) -> None:  # type: ignore[override]
        message = "this is a gateway: give the worker's --registry a registry's address"
        await failures.abort(context, Reason.NOT_A_REGISTRY.error(message))

    async def Retire(
        self, request: registry_pb2.RetireRequest, context: Context
    ) -> registry_pb2.RetireResponse:
        message = "this is a gateway: only a registry retires workers and names"
        await failures.abort(context, Reason.NOT_A_REGISTRY.error(message))

    def _start(self, start: generate_pb2.Start, emit: Emit) -> CallHandle:
        return self._mesh.start(start, lambda event: self._loop.call_soon_threadsafe(emit, event))

    def _snapshot(self) -> registry_pb2.WatchResponse:
        snapshot = self._mesh.whole_snapshot()
        snapshot.from_gateway = True
        for worker in snapshot.workers:  # they derive from other callers' requests
            worker.load.ClearField("recent_prefixes")
            worker.load.ClearField("standby_for")
            worker.load.ClearField("loaded_adapters")
        return snapshot

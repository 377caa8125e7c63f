"""The worker's unary RPCs."""

from collections.abc import Awaitable, Callable
from typing import Any

from tokenloom.internal import images
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import CALLER_METADATA, current_caller
from tokenloom.internal.rpc.failures import Context, reports_failures
from tokenloom.v1 import model_pb2 as pb
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse
from tokenloom.v1.embed_pb2_grpc import EmbedServiceServicer
from tokenloom.v1.model_pb2_grpc import ModelServiceServicer
from tokenloom.v1.worker_pb2 import DrainRequest, DrainResponse, StandByRequest, StandByResponse
from tokenloom.v1.worker_pb2_grpc import WorkerServiceServicer
from tokenloom_service.telemetry import gen_ai
from tokenloom_worker.host.host import Host
from tokenloom_worker.host.runtime import Runtime, SharesBlocks

_Request = pb.TokenizeRequest | pb.DetokenizeRequest | EmbedRequest | ScoreRequest


class WorkerServices(ModelServiceServicer, EmbedServiceServicer, WorkerServiceServicer):
    def __init__(
        self, host: Host, drain: Callable[[DrainRequest], Awaitable[DrainResponse]]
    ) -> None:
        self._host = host
        self._drain = drain

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=self._host.models)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with reports_failures(context):
            return pb.DescribeResponse(model=self._host.model_named(request.model))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._host.monitor.unary("Tokenize", context):
            runtime = self._receive(request, context)
            images.check_chat(request.chat, self._host.model_named(request.model))
            return await runtime.tokenize(request)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with self._host.monitor.unary("Detokenize", context):
            runtime = self._receive(request, context)
            return pb.DetokenizeResponse(text=await runtime.detokenize(request))

    async def Embed(self, request: EmbedRequest, context: Context) -> EmbedResponse:
        async with self._host.monitor.unary("Embed", context) as span:
            response = await self._host.embed(self._receive(request, context), request)
            if span:
                span.describe(gen_ai.of_embeddings(request.model, response))
            return response

    async def Score(self, request: ScoreRequest, context: Context) -> ScoreResponse:
        async with self._host.monitor.unary("Score", context) as span:
            response = await self._host.score(self._receive(request, context), request)
            if span:
                span.describe(gen_ai.of_scores(request, response))
            return response

    async def Drain(self, request: DrainRequest, context: Context) -> DrainResponse:
        return await self._drain(request)

    async def StandBy(self, request: StandByRequest, context: Context) -> StandByResponse:
        async with reports_failures(context):
            if not isinstance(runtime := self._host.runtime, SharesBlocks):
                problem = "has no KV cache in this worker"
                raise failures.invalid("model", problem, Reason.UNSUPPORTED_OPERATION)
            if self._host.draining:
                raise Reason.DRAINING.error("the worker is shutting down")
            self._host.check_healthy()
            return await runtime.stand_by(request)

    def _receive(self, request: _Request, context: Context) -> Runtime:
        """Notes the caller, and finds the runtime that serves the request's model."""
        self._host.calls += 1
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        current_caller.set(metadata.get(CALLER_METADATA, b"").decode(errors="replace"))
        runtime = self._host.runtime_for(request.model)
        images.check_sizes(request)
        return runtime

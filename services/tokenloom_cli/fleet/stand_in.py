"""Holds the place of models that are not loaded, so that callers need not know.

It takes a lease and calls as a worker does, inside the process of `serve`. It keeps each call
waiting until real workers are listed, or fails the call with the reason why none will be.
"""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from tokenloom import TokenloomError, __version__
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import addresses, failures
from tokenloom.internal.rpc.failures import Context, reports_failures
from tokenloom.v1 import embed_pb2, generate_pb2, generate_pb2_grpc, model_pb2, registry_pb2
from tokenloom.v1.embed_pb2_grpc import EmbedServiceStub, add_EmbedServiceServicer_to_server
from tokenloom.v1.model_pb2_grpc import ModelServiceStub, add_ModelServiceServicer_to_server
from tokenloom_service.rpc.generate_service import GenerateService
from tokenloom_service.rpc.server import RpcServer
from tokenloom_service.rpc.session import Emit
from tokenloom_worker.host.lease import Leases
from tokenloom_worker.settings import WorkerSettings

_POLL_SECONDS = 0.05
_MAX_UNARY_CALLS = 256  # unlike a generation, each keeps its request in memory


@dataclass(eq=False)
class _Held:
    """A generation. Its caller sends the Start and any Updates again to the real worker."""

    emit: Emit
    among: set["_Held"]

    def cancel(self) -> None:
        self.among.discard(self)

    def grant(self, tokens: int) -> None:
        pass

    def update(self, update: generate_pb2.Update) -> None:
        pass

    def finish_here(self) -> None:
        pass


class StandIn:
    running = True

    def __init__(
        self, models: Sequence[model_pb2.Model], settings: WorkerSettings, capacity: int
    ) -> None:
        """`settings` are those of the workers that it stands in for."""
        self.successor = ""  # the address of a worker that answers the unary calls which waited
        self.leaving = self.gone = False
        self._models = list(map(_without_identity, models))
        self._capacity = capacity
        self._security = settings.security()
        self._server = RpcServer(settings.host, 0, settings.authenticator())
        self.address = addresses.join(settings.host, self._server.port)
        self._generate = GenerateService(self._hold)
        self._held: set[_Held] = set()
        self._unary_calls: set[asyncio.Future[None]] = set()
        self._refusal, self._refuse_until = Reason.DRAINING.error("the model has moved"), 0.0
        self._closing: asyncio.Task[None] | None = None
        listing = registry_pb2.Worker(
            id=secrets.token_hex(6),
            address=self.address,
            models=self._models,
            state=registry_pb2.WORKER_STATE_READY,
            stand_in=registry_pb2.STAND_IN_IDLE,
            version=__version__,
        )
        self._leases = Leases([settings.registry], self._security, listing, later=True)

    @property
    def waiting(self) -> int:
        return len(self._held) + len(self._unary_calls)

    async def join(self) -> None:
        server = self._server.grpc
        generate_pb2_grpc.add_GenerateServiceServicer_to_server(self._generate, server)
        add_ModelServiceServicer_to_server(self, server)  # type: ignore[arg-type]
        add_EmbedServiceServicer_to_server(self, server)  # type: ignore[arg-type]
        await self._server.start([p.DESCRIPTOR for p in (embed_pb2, generate_pb2, model_pb2)])
        self._leases.take()

    def tend(self) -> None:
        self._leases.report(
            registry_pb2.WORKER_STATE_READY, registry_pb2.Load(waiting=self.waiting)
        )

    def show_loading(self, model: str, progress: str = "") -> None:
        self._refuse_until = 0
        loading = registry_pb2.Loading(model=model, progress=progress)
        self._leases.mark(registry_pb2.STAND_IN_LOADING, loading)

    def show_failure(self, error: TokenloomError, seconds: float = math.inf) -> None:
        """Fails the calls that wait, and those that come within `seconds`."""
        for_good = seconds == math.inf
        self._leases.mark(registry_pb2.STAND_IN_FAILED if for_good else registry_pb2.STAND_IN_IDLE)
        self._refuse(error, seconds)

    def leave(self) -> None:
        """Callers take a generation that fails as `draining` to another worker."""
        self.leaving = True
        self._refuse(Reason.DRAINING.error("the model's workers have changed"), math.inf)
        self._closing = asyncio.create_task(self._close_when_done())

    async def close(self) -> None:
        self._leases.close()
        self._generate.go_away("the model's workers have changed")
        await self._server.stop()
        self.gone = True

    async def ListModels(self, request: object, context: Context) -> model_pb2.ListModelsResponse:
        return model_pb2.ListModelsResponse(models=self._models)

    async def Describe(
        self, request: model_pb2.DescribeRequest, context: Context
    ) -> model_pb2.DescribeResponse:
        if not (found := [m for m in self._models if request.model in ("", *m.names)]):
            await failures.abort(context, failures.unknown_model(request.model, []))
        return model_pb2.DescribeResponse(model=found[0])

    async def Tokenize(self, request: object, context: Context) -> Any:
        return await self._relay(lambda to: ModelServiceStub(to).Tokenize, request, context)

    async def Detokenize(self, request: object, context: Context) -> Any:
        return await self._relay(lambda to: ModelServiceStub(to).Detokenize, request, context)

    async def Embed(self, request: object, context: Context) -> Any:
        return await self._relay(lambda to: EmbedServiceStub(to).Embed, request, context)

    async def Score(self, request: object, context: Context) -> Any:
        return await self._relay(lambda to: EmbedServiceStub(to).Score, request, context)

    def _hold(self, start: generate_pb2.Start, emit: Emit) -> _Held:
        if time.monotonic() < self._refuse_until:
            raise self._refusal.with_traceback(None)
        if len(self._held) >= self._capacity:
            raise failures.overloaded(f"{self._capacity} generations are waiting for it to load")
        self._held.add(held := _Held(emit, self._held))
        return held

    async def _relay(
        self, method_on: Callable[[grpc.aio.Channel], Any], request: object, context: Context
    ) -> Any:
        released = asyncio.get_running_loop().create_future()
        async with reports_failures(context):
            if len(self._unary_calls) >= _MAX_UNARY_CALLS:
                raise failures.overloaded(f"{_MAX_UNARY_CALLS} calls are waiting for it to load")
            self._unary_calls.add(released)
            try:
                if time.monotonic() >= self._refuse_until:
                    await released
                if not (self.leaving and self.successor):
                    raise self._refusal.with_traceback(None)
                metadata = tuple(context.invocation_metadata() or ())  # the token, and the caller
                async with self._security.open_async_channel(self.successor, ()) as channel:
                    return await method_on(channel)(request, metadata=metadata)
            except grpc.RpcError as error:
                raise failures.from_rpc(error, self.successor) from error
            finally:
                self._unary_calls.remove(released)

    def _refuse(self, error: TokenloomError, seconds: float) -> None:
        self._refusal, self._refuse_until = error, time.monotonic() + seconds
        while self._held:
            self._held.pop().emit(generate_pb2.Event(failed=failures.to_proto(error)))
        for released in self._unary_calls:
            if not released.done():
                released.set_result(None)

    async def _close_when_done(self) -> None:
        # A caller closes its channel once the Generate stream ends, and its unary calls with it.
        while self._unary_calls or not self._generate.idle:
            await asyncio.sleep(_POLL_SECONDS)
        await self.close()


def _without_identity(model: model_pb2.Model) -> model_pb2.Model:
    """It must not pass for a replica, or a stream that can finish would be handed over to it."""
    copy = model_pb2.Model()
    copy.CopyFrom(model)
    copy.model_fingerprint, copy.numerics_id = f"not loaded: {model.names[0]}", ""
    return copy

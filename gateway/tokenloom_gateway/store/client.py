"""Calls the store, and tries again at any replica while it restarts."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import addresses, failures
from tokenloom.internal.rpc.security import Security
from tokenloom.v1.store_pb2 import GetResponseRequest
from tokenloom.v1.store_pb2_grpc import StoreServiceStub
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_service.batches import SILENCE_SECONDS
from tokenloom_service.process import ServiceError

Reply = TypeVar("Reply")
Channel = grpc.aio.Channel

PATIENCE_SECONDS = 10.0  # enough for a store to restart
_WRITTEN_BYTES_PER_SECOND = 2 * 2**20  # at worst. A response with images may have 60 MiB
_PAUSE_SECONDS = 0.1
_PROBE_SECONDS = 2
_OPTIONS = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.lb_policy_name", "round_robin"),  # over a name's addresses
)
_TRANSIENT = (Reason.STORE_UNAVAILABLE, Reason.DATABASE_UNAVAILABLE)


class StoreClient:
    """Every call of the store may be repeated. Its methods raise TokenloomError."""

    def __init__(self, settings: GatewaySettings) -> None:
        try:
            self._addresses = addresses.parse_list(settings.store) if settings.store else []
            security = Security(settings.store_token or settings.mesh_token, settings.mesh_tls)
        except ValueError as error:
            raise ServiceError(f"--store: {error}") from error
        self._security = security
        self._channels = [security.open_async_channel(a, _OPTIONS) for a in self._addresses]
        self._metadata = security.metadata
        self._current = 0
        self._conversations = random.randrange(2**16)  # so that gateways spread over the replicas
        self._has_no_database = False
        # A stream that has begun waits as long for a store as it would for a worker.
        self.stream_patience = max(PATIENCE_SECONDS, settings.replica_wait)

    @property
    def exists(self) -> bool:
        return bool(self._channels) and not self._has_no_database

    async def keep_probing(self) -> None:
        """A store with --database none counts as no store, until it restarts with a database."""
        while self._channels:
            try:
                await self.call(lambda c: StoreServiceStub(c).GetResponse, GetResponseRequest(), 0)
            except TokenloomError as error:  # there is no response without an id
                if error.reason != Reason.STORE_UNAVAILABLE:
                    self._has_no_database = error.reason == Reason.NO_STORE
            await asyncio.sleep(_PROBE_SECONDS)
            await self._reopen_failed_channels()

    async def _reopen_failed_channels(self) -> None:
        """A stopped container has no name, and gRPC waits up to 2 minutes to look it up again."""
        for replica, channel in enumerate(self._channels):
            if channel.get_state() == grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                address = self._addresses[replica]
                self._channels[replica] = self._security.open_async_channel(address, _OPTIONS)
                await channel.close(grace=SILENCE_SECONDS)

    def require(self, what: str, field: str = "") -> None:
        if not self.exists:
            message = (
                f"{what} needs a store, and this server has none: it was started with "
                "--database none, or its gateway without --store"
            )
            raise Reason.NO_STORE.error(message, field)

    async def call(
        self,
        method_on: Callable[[Channel], Callable[..., Awaitable[Reply]]],
        request: Message,
        patience: float = PATIENCE_SECONDS,
    ) -> Reply:
        timeout = SILENCE_SECONDS + request.ByteSize() / _WRITTEN_BYTES_PER_SECOND
        deadline = time.monotonic() + patience
        while True:
            method = method_on(self._channels[replica := self._current])
            try:
                return await method(request, timeout=timeout, metadata=self._metadata)
            except grpc.aio.AioRpcError as error:
                await self._prepare_retry(replica, _failure_of(error), deadline)

    async def stream(
        self,
        method_on: Callable[[Channel], Callable[..., Any]],
        request: object,
        patience: float = PATIENCE_SECONDS,
    ) -> AsyncGenerator[Any]:
        """Each try sends `request` as it then is, so keep it asking for what is still missing."""
        deadline = None
        while True:
            method = method_on(self._channels[replica := self._current])
            call = method(request, metadata=self._metadata)
            try:
                while (reply := await read_next(call)) is not grpc.aio.EOF:
                    deadline = None
                    yield reply
                return
            except (grpc.aio.AioRpcError, TimeoutError) as error:
                deadline = deadline or time.monotonic() + patience
                await self._prepare_retry(replica, _failure_of(error), deadline)
            finally:
                call.cancel()

    @contextmanager
    def converse(self, method_on: Callable[[Channel], Callable[..., Any]]) -> Iterator[Any]:
        """One try of a stream in both directions. Each try goes to the next replica."""
        self._conversations += 1
        channel = self._channels[self._conversations % len(self._channels)]
        call = method_on(channel)(metadata=self._metadata)
        try:
            yield call
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            raise _failure_of(error) from None
        except asyncio.CancelledError:  # which gRPC also raises for a channel that was reopened
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise Reason.STORE_UNAVAILABLE.error("the store's channel was closed") from None
        finally:
            call.cancel()

    async def _prepare_retry(self, replica: int, failure: TokenloomError, deadline: float) -> None:
        if failure.reason not in _TRANSIENT or time.monotonic() > deadline:
            raise failure from None
        self._current = (replica + 1) % len(self._channels)
        await asyncio.sleep(_PAUSE_SECONDS)


async def read_next(call: Any) -> Any:
    """Raises TimeoutError if the store has fallen silent."""
    async with asyncio.timeout(SILENCE_SECONDS):
        return await call.read()


def _failure_of(error: Any) -> TokenloomError:
    if isinstance(error, TimeoutError) or error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return Reason.STORE_UNAVAILABLE.error("the store has stopped answering")
    failure = failures.from_rpc(error, "the store")
    if failure.reason == Reason.UNREACHABLE:
        return Reason.STORE_UNAVAILABLE.error(failure.message)
    if failure.reason == Reason.INVALID_MESH_TOKEN:
        message = "the store refuses this gateway: their --store-token or --mesh-token differ"
        return Reason.INVALID_MESH_TOKEN.error(message)
    return failure

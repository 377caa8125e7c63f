"""What the registry of `serve` lists."""

from collections.abc import Iterable

import grpc

from tokenloom.internal.rpc.registries import RegistryCalls
from tokenloom.internal.rpc.security import Security
from tokenloom.v1.registry_pb2 import RetireRequest, WatchRequest, Worker
from tokenloom.v1.registry_pb2_grpc import RegistryServiceStub

_CALL_SECONDS = 5


class Listings:
    def __init__(self, registry: str, security: Security) -> None:
        self._registry = registry
        self._security = security
        self._by_address: dict[str, Worker] = {}  # replaced whole, by the watch's thread
        self._calls = RegistryCalls([registry], security, self._watch, lambda *_: None)

    def of(self, address: str) -> Worker | None:
        return self._by_address.get(address)

    async def retire(self, addresses: Iterable[str], names: Iterable[str]) -> bool:
        """False if the registry is away."""
        request = RetireRequest(addresses=addresses, names=names)
        async with self._security.open_async_channel(self._registry, ()) as channel:
            retire = RegistryServiceStub(channel).Retire
            try:
                await retire(request, timeout=_CALL_SECONDS, metadata=self._security.metadata)
            except grpc.RpcError:
                return False
        return True

    def close(self) -> None:
        self._calls.close()

    def _watch(self, address: str, registry: RegistryServiceStub) -> None:
        try:
            for snapshot in registry.Watch(WatchRequest()):
                self._by_address = {worker.address: worker for worker in snapshot.workers}
        finally:
            self._by_address = {}

"""Finds the other replicas of a worker's model. Each method blocks, so call it on a thread."""

from collections.abc import Sequence
from contextlib import suppress

import grpc

from tokenloom.internal.rpc.security import Security
from tokenloom.v1.model_pb2 import Model
from tokenloom.v1.registry_pb2 import WORKER_STATE_READY, WatchRequest, Worker
from tokenloom.v1.registry_pb2_grpc import RegistryServiceStub

_REGISTRY_SECONDS = 1.0


class Peers:
    """Asks for one snapshot when needed. A standing watch from each worker would cost n * n."""

    def __init__(self, own_id: str, registries: Sequence[str], security: Security) -> None:
        self._own_id = own_id
        self._registries = registries
        self._security = security

    def replicas(self, model: Model) -> list[Worker] | None:
        """The ready replicas, or None if no registry answers.

        Replicas with the same numerics come first. They follow this worker in a ring of ids, so
        each worker is the first choice of one other.
        """
        if (workers := self._snapshot()) is None:
            return None
        order = [
            ((served.numerics_id != model.numerics_id, worker.id < self._own_id, worker.id), worker)
            for worker in workers
            for served in worker.models
            if worker.id != self._own_id
            and worker.state == WORKER_STATE_READY
            and served.model_fingerprint == model.model_fingerprint
            and model.names[0] in served.names
        ]
        return [worker for _, worker in sorted(order, key=lambda entry: entry[0])]

    def dial(self, worker: Worker) -> grpc.Channel:
        return self._security.open_channel(worker.address)

    def _snapshot(self) -> Sequence[Worker] | None:
        for address in self._registries:
            with self._security.open_channel(address) as channel, suppress(grpc.RpcError):
                watch = RegistryServiceStub(channel).Watch
                for snapshot in watch(WatchRequest(), timeout=_REGISTRY_SECONDS):
                    return snapshot.workers
        return None

"""Keeps the worker listed in every registry."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import grpc

from tokenloom import TokenloomError
from tokenloom.internal.routing.directory import names_of
from tokenloom.internal.rpc.registries import RegistryCalls
from tokenloom.internal.rpc.security import Security
from tokenloom.internal.rpc.transport import PACED_LEASE
from tokenloom.v1 import registry_pb2 as pb
from tokenloom.v1.model_pb2 import Model
from tokenloom.v1.registry_pb2_grpc import RegistryServiceStub

log = logging.getLogger(__name__)

RENEW_SECONDS = 0.8
PACED_SECONDS = 0.95  # between reports to a registry that holds many workers
_RETIRE_SECONDS = 2


class Leases:
    """Sends only what `report` is given, so that a stuck event loop lets the leases lapse."""

    def __init__(
        self, registries: Sequence[str], security: Security, worker: pb.Worker, later: bool = False
    ) -> None:
        """With `later`, the worker is not listed until `take` is called."""
        self._changed = threading.Condition()
        self._latest = worker
        self._reported_at = time.monotonic()
        self._complaints: dict[str, str] = {}
        self._granted: dict[str, tuple[RegistryServiceStub, str]] = {}  # and our address there
        self._dial = partial(RegistryCalls, registries, security, self._hold, self._complain)
        self._calls: RegistryCalls | None = None if later else self._dial()

    def take(self) -> None:
        self._calls = self._calls or self._dial()

    def report(
        self, state: "pb.WorkerState.ValueType", load: pb.Load, model: Model | None = None
    ) -> None:
        """`model` replaces the listed model: an outside engine can come back changed."""
        due = time.monotonic() - self._reported_at >= RENEW_SECONDS
        if due or state != self._latest.state or _routing(load) != _routing(self._latest.load):
            worker = pb.Worker()
            worker.CopyFrom(self._latest)
            worker.state, worker.report_number = state, worker.report_number + 1
            worker.load.CopyFrom(load)
            if model:
                worker.models[0].CopyFrom(model)
            with self._changed:
                self._latest, self._reported_at = worker, time.monotonic()
                self._changed.notify_all()

    def mark(self, stand_in: "pb.StandIn.ValueType", loading: pb.Loading | None = None) -> None:
        worker = pb.Worker()
        worker.CopyFrom(self._latest)
        worker.ClearField("loading")
        if loading:
            worker.loading.CopyFrom(loading)
        worker.stand_in, worker.report_number = stand_in, worker.report_number + 1
        with self._changed:
            self._latest = worker
            self._changed.notify_all()

    def retire(self) -> None:
        """Blocks. A registry that is down or too old keeps the names, as unavailable."""
        names = names_of([self._latest])
        for registry, address in list(self._granted.values()):
            with suppress(grpc.RpcError, ValueError):  # the second from a closed channel
                registry.Retire(pb.RetireRequest(addresses=[address], names=names), _RETIRE_SECONDS)

    def close(self) -> None:
        if self._calls:
            self._calls.close()

    def _hold(self, address: str, registry: RegistryServiceStub) -> None:
        ended, paced = threading.Event(), threading.Event()
        try:
            lease = registry.Lease(self._reports(ended, paced))
            for granted in lease:
                if PACED_LEASE in lease.initial_metadata():
                    paced.set()
                self._complaints.pop(address, None)
                self._granted[address] = registry, granted.address
                if not self._latest.HasField("loading"):  # such a notice is no worker
                    log.info("registered with %s as %s", address, granted.address)
        finally:
            self._granted.pop(address, None)
            ended.set()

    def _reports(self, ended: threading.Event, paced: threading.Event) -> Iterator[pb.LeaseRequest]:
        sent, sent_at = None, 0.0
        while not ended.is_set():
            with self._changed:
                early_by = sent_at + PACED_SECONDS - time.monotonic() if paced.is_set() else 0
                if self._latest is sent:
                    self._changed.wait(RENEW_SECONDS)
                    continue
                # A new state never waits, since the state decides whether the worker gets requests.
                if sent and early_by > 0 and self._latest.state == sent.state:
                    self._changed.wait(early_by)
                    continue
                sent, sent_at = self._latest, time.monotonic()
            yield pb.LeaseRequest(worker=sent)

    def _complain(self, address: str, error: TokenloomError) -> None:
        if self._complaints.get(address) != error.reason:  # once, not at every retry
            self._complaints[address] = error.reason
            log.warning("not registered with %s, and will keep trying: %s", address, error)


def _routing(load: pb.Load) -> tuple[object, ...]:
    """The part of a load whose change is reported at once."""
    return load.running, load.waiting, load.paused, load.recent_prefixes[-1:], load.standby_for[-1:]

"""RegistryService: the table of leases."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import unquote

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.directory import is_leaving, names_of
from tokenloom.internal.rpc import addresses, failures
from tokenloom.internal.rpc.failures import Context
from tokenloom.internal.rpc.transport import PACED_LEASE
from tokenloom.v1 import registry_pb2 as pb
from tokenloom.v1.registry_pb2_grpc import RegistryServiceServicer
from tokenloom_service.rpc.snapshots import SnapshotFeed

log = logging.getLogger(__name__)

LEASE_SECONDS = 4
_TICK_SECONDS = 0.25
# A busy worker's load changes ten times a second. Only so many workers may report each change.
UNPACED_LEASES = 16
_RETIRED_NAMES = 1024  # every snapshot carries them, so the oldest are forgotten


@dataclass(eq=False)
class _Lease:
    worker: pb.Worker


class RegistryService(RegistryServiceServicer):
    def __init__(self) -> None:
        self._by_address: dict[str, _Lease] = {}
        self._retired: dict[str, None] = {}
        self._heard_at: dict[asyncio.Timeout, float] = {}
        self._loop = asyncio.get_running_loop()
        self._warming = True
        self._awake_since = self._ticked_at = self._loop.time()
        self.feed = SnapshotFeed(self._snapshot)
        self._tick()

    async def Lease(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.LeaseRequest], context: Context
    ) -> None:
        try:
            async with self._until_silent() as silence:
                if first := await context.read():
                    await self._hold(self._grant(first.worker, context.peer()), silence, context)
        except TokenloomError as error:
            log.warning("ended a lease from %s: %s", context.peer(), error)
            await failures.abort(context, error)

    async def Watch(
        self, request: pb.WatchRequest, context: Context
    ) -> AsyncIterator[pb.WatchResponse]:
        async for snapshot in self.feed.watch():
            yield snapshot

    async def Retire(self, request: pb.RetireRequest, context: Context) -> pb.RetireResponse:
        for address in request.addresses:
            if lease := self._by_address.get(address):
                lease.worker.superseded = True
        kept = names_of(worker for worker in self.workers() if not is_leaving(worker))
        names = self._retired | {name: None for name in request.names if name not in kept}
        self._retired = dict.fromkeys(list(names)[-_RETIRED_NAMES:])
        self.feed.changed()
        return pb.RetireResponse()

    def _grant(self, worker: pb.Worker, peer: str) -> _Lease:
        if not (worker.id.isprintable() and worker.id):
            raise failures.invalid("id", "must be printable and not empty")
        _check_names(worker)
        worker.address = _dialable(worker.address, peer)
        holder = self._by_address.get(worker.address)
        # The same id is a worker that reconnected before its old stream was seen to die.
        if holder and holder.worker.id != worker.id:
            raise Reason.ADDRESS_CONFLICT.error(
                f"workers {holder.worker.id} and {worker.id} both claim {worker.address}. "
                "Give each an address of its own with --advertise.",
                "address",
            )
        lease = self._by_address[worker.address] = _Lease(worker)
        for name in () if is_leaving(worker) else names_of([worker]):
            self._retired.pop(name, None)
        self.feed.changed()
        if not worker.HasField("loading"):  # which would say that it is ready
            log.info("worker %s joined at %s", worker.id, worker.address)
        return lease

    @asynccontextmanager
    async def _until_silent(self) -> AsyncIterator[asyncio.Timeout]:
        """The tick ends it, which is cheaper than a timer for each report."""
        try:
            async with asyncio.timeout(None) as silence:
                self._heard_at[silence] = self._loop.time()
                try:
                    yield silence
                finally:
                    del self._heard_at[silence]
        except TimeoutError:
            message = f"no report for {LEASE_SECONDS} s"
            raise Reason.LEASE_EXPIRED.error(message) from None

    async def _hold(self, lease: _Lease, silence: asyncio.Timeout, context: Context) -> None:
        worker_id, address = lease.worker.id, lease.worker.address
        try:
            if len(self._by_address) > UNPACED_LEASES:
                await context.send_initial_metadata((PACED_LEASE,))
            granted = pb.LeaseResponse(address=address)
            granted.lease_period.FromSeconds(LEASE_SECONDS)
            await context.write(granted)
            while request := await context.read():
                self._heard_at[silence], report = self._loop.time(), request.worker
                report.id, report.address = worker_id, address
                report.superseded = lease.worker.superseded
                lease.worker.report_number = report.report_number
                # A plain renewal is no news to watchers. `!=` would walk the prefixes one by one.
                if report.SerializeToString() != lease.worker.SerializeToString():
                    _check_names(report)
                    lease.worker = report
                    self.feed.changed()
        finally:
            if self._by_address.get(address) is lease:
                del self._by_address[address]
                self.feed.changed()
                if not lease.worker.HasField("loading"):
                    log.info("worker %s left", worker_id)

    def workers(self) -> list[pb.Worker]:
        return [lease.worker for lease in self._by_address.values()]

    def _snapshot(self) -> pb.WatchResponse:
        return pb.WatchResponse(
            workers=self.workers(),
            warming=self._warming or self._was_paused(),
            retired_names=self._retired,
        )

    def _was_paused(self) -> bool:
        return self._loop.time() - self._ticked_at > LEASE_SECONDS / 2

    def _tick(self) -> None:
        # Leases lapse while this process is paused, so after a pause it warms up again.
        if self._was_paused():
            self._awake_since = self._loop.time()
        self._ticked_at = self._loop.time()
        warming = self._ticked_at - self._awake_since < LEASE_SECONDS
        if warming != self._warming:
            self._warming = warming
            self.feed.changed()
        for silence, heard_at in self._heard_at.items():
            if self._ticked_at - heard_at > LEASE_SECONDS and silence.when() is None:
                silence.reschedule(0)
        self._loop.call_later(_TICK_SECONDS, self._tick)


def _check_names(worker: pb.Worker) -> None:
    """Every watcher knows a model by its first name."""
    if not all(model.names for model in worker.models):
        raise failures.invalid("models", "must each have a name")


def _dialable(address: str, peer: str) -> str:
    try:
        host, port = addresses.split(address)
    except ValueError:
        host, port = "", 0
    if not (port and address.isprintable()) or (host and addresses.is_wildcard(host)):
        raise failures.invalid("address", f"{failures.quoted(address)} cannot be dialled")
    # A peer looks like "ipv4:10.0.0.7:41234" or "ipv6:%5B::1%5D:41234".
    return addresses.join(host or addresses.split(unquote(peer).partition(":")[2])[0], port)

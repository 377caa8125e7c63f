"""One deployment as it runs: loaded, idle behind a stand-in, or failed."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Sequence

from tokenloom.internal.reasons import Reason
from tokenloom.v1.model_pb2 import Model
from tokenloom_cli.config.deployments import Deployment
from tokenloom_cli.fleet.replica import Replica
from tokenloom_cli.fleet.roster import Member, Roster, until
from tokenloom_cli.fleet.stand_in import StandIn
from tokenloom_service.process import ServiceError

log = logging.getLogger(__name__)

# Clients repeat a failed request at once, and each repeat must not load a broken model again.
_RETRY_LOAD_SECONDS = 5


class Served:
    """Its members change only under `switching`, so a reload that holds it may take them."""

    def __init__(
        self, deployment: Deployment, roster: Roster, neighbours: Callable[[Deployment], int]
    ) -> None:
        self.deployment = deployment
        self.replicas: list[Replica] = []
        self.stand_in: StandIn | None = None
        self.failure = ""  # why it is not served until a reload
        self.known: Sequence[Model] = ()  # its models, as its workers last listed them
        self.loading = False
        self.kept_awake = False  # a reload is counting on its workers
        self.switching = asyncio.Lock()
        self._roster = roster
        self._neighbours = neighbours
        self._change: asyncio.Task[None] | None = None
        self._calls: object = None
        self._used_at = time.monotonic()

    @property
    def members(self) -> list[Member]:
        return [*self.replicas, *filter(None, [self.stand_in])]

    @property
    def settled(self) -> bool:
        return not self._change or self._change.done()

    def start(self) -> None:
        """At the start of `serve`, and again for a model that failed."""
        if self.deployment.idle_seconds and not self.deployment.fault:
            self._begin(self._unload())
        else:
            self._load_soon()

    def stop(self) -> None:
        """Gives up any loading. What is listed stays so."""
        if self._change:
            self._change.cancel()

    def tend(self) -> None:
        if not (self.settled and (idle_seconds := self.deployment.idle_seconds)):
            return
        if self.stand_in and self.stand_in.waiting and not self.failure:
            log.info("loading %s for a request", self.deployment.name)
            self._load_soon()
        elif self.replicas and self._unused_seconds() > idle_seconds and not self.kept_awake:
            log.info("unloading %s, unused for %g s", self.deployment.name, idle_seconds)
            self._begin(self._unload())

    def _unused_seconds(self) -> float:
        """A worker that is not listed may be restarting, with streams that wait for it."""
        listed = list(filter(None, (replica.listing for replica in self.replicas)))
        calls = [(worker.id, worker.load.calls) for worker in listed]
        busy = any(w.load.running or w.load.waiting or w.load.paused for w in listed)
        if busy or calls != self._calls or len(listed) < len(self.replicas):
            self._calls, self._used_at = calls, time.monotonic()
        if listed:
            self.known = listed[0].models
        return time.monotonic() - self._used_at

    def _begin(self, change: Coroutine[None, None, None]) -> None:
        self._change = asyncio.create_task(change)
        self._change.add_done_callback(self._report_crash)

    def _report_crash(self, change: asyncio.Task[None]) -> None:
        if not change.cancelled() and (error := change.exception()):
            log.error("could not load or unload %s", self.deployment.name, exc_info=error)

    def _load_soon(self) -> None:
        self.loading, self.failure = True, ""
        self._begin(self._load())

    async def _load(self) -> None:
        staged: list[Replica] = []
        if self.stand_in:
            self.stand_in.show_loading(self.deployment.name)
        try:
            if self.deployment.fault:
                raise ServiceError(self.deployment.fault)
            neighbours = self._neighbours(self.deployment)
            while len(staged) < self.deployment.workers:
                staged.append(self._roster.start_replica(self.deployment, neighbours))
            await self._show_progress(staged)
            if failure := next(filter(None, (replica.failure for replica in staged)), None):
                raise ServiceError(failure)
            async with self.switching:
                if self.stand_in:
                    self.stand_in.successor = staged[0].address
                leaving, self.replicas, self.stand_in, staged = self.members, staged, None, []
                await self._roster.switch(self.replicas, leaving)
            return
        except ServiceError as error:
            cause = str(error)
        finally:
            self.loading = False
            for replica in staged:
                replica.leave()
        await self._fail(cause)

    async def _show_progress(self, staged: Sequence[Replica]) -> None:
        """Returns once they have all loaded, or one has failed."""

        def has_ended() -> bool:
            return all(r.running for r in staged) or any(r.failure for r in staged)

        def progress() -> str:
            """The fullest, since a replica that waits for another's compiler cannot say so."""
            return max((replica.progress for replica in staged), key=len, default="")

        await until(lambda: self._roster.gateway)  # by then the registry listens
        listing, shown = self.stand_in or self._roster.new_notice(self.deployment), ""
        is_notice = listing is not self.stand_in
        try:
            if is_notice:
                listing.show_loading(self.deployment.name)
                await listing.join()
            while not has_ended():
                await until(lambda: has_ended() or progress() != shown)
                listing.show_loading(self.deployment.name, shown := progress())
        finally:
            if is_notice:
                await listing.close()

    async def _fail(self, cause: str) -> None:
        error = Reason.LOAD_FAILED.error(f"{self.deployment.name} could not be loaded: {cause}")
        again = self.deployment.idle_seconds and not self.deployment.fault
        self.failure = "" if again else cause
        async with self.switching:
            arriving = [] if self.stand_in else [self.new_stand_in()]
            assert self.stand_in
            self.stand_in.show_failure(error, _RETRY_LOAD_SECONDS if again else math.inf)
            await self._roster.switch(arriving, [])
        log.error("%s", error)

    async def _unload(self) -> None:
        async with self.switching:
            if not self.kept_awake:
                stand_in, leaving, self.replicas = self.new_stand_in(), self.replicas, []
                await self._roster.switch([stand_in], leaving)

    def new_stand_in(self) -> StandIn:
        self.stand_in = self._roster.new_stand_in(self.deployment, self.known)
        return self.stand_in

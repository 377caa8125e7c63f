"""Every worker and stand-in of `serve`, and the one way in which some take over from others."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from tokenloom.internal.rpc.security import Security
from tokenloom.v1.model_pb2 import Model
from tokenloom_cli.config.deployments import Deployment
from tokenloom_cli.fleet.listings import Listings
from tokenloom_cli.fleet.replica import Replica
from tokenloom_cli.fleet.stand_in import StandIn
from tokenloom_cli.processes.local_mesh import INTERNAL
from tokenloom_cli.processes.supervisor import POLL_SECONDS, Child, Supervisor
from tokenloom_service.process import ServiceError
from tokenloom_worker.settings import CPU_MAX_RUNNING, WorkerSettings

Member = Replica | StandIn

# Only the gateway says what it has seen. Other watchers of the registry get this much longer.
_OTHER_WATCHERS_SECONDS = 0.5
_RETIRE_AGAIN_SECONDS = 1  # in case the registry has restarted


async def until(done: Callable[[], object]) -> None:
    while not done():
        await asyncio.sleep(POLL_SECONDS)


class Roster:
    gateway: Child | None = None  # once it has been started

    def __init__(self, supervisor: Supervisor, registry: str, security: Security) -> None:
        self._supervisor = supervisor
        self._registry = registry
        self._listings = Listings(registry, security)
        self._members: list[Member] = []

    def tend(self) -> None:
        self._members = [member for member in self._members if not member.gone]
        for member in self._members:
            member.tend()

    def start_replica(
        self, deployment: Deployment, neighbours: int, replaced: Collection[Replica] = ()
    ) -> Replica:
        """The replica gets the first place (and so GPU) that is free once `replaced` have left."""
        staying = (m for m in self._members if isinstance(m, Replica) and not m.leaving)
        local = (r for r in staying if r.settings.upstream is None and r not in replaced)
        taken = {replica.settings.place for replica in local}
        place = next(place for place in itertools.count() if place not in taken)
        settings = replace(self._internal(deployment), neighbours=neighbours, place=place)
        try:
            self._members.append(replica := Replica(self._supervisor, self._listings, settings))
        except OSError as error:
            raise ServiceError(f"cannot start a process: {error.strerror}") from error
        return replica

    def new_stand_in(self, deployment: Deployment, known: Sequence[Model]) -> StandIn:
        """`known` describes the models, if they have been loaded before."""
        settings = self._internal(deployment)
        unknown = [
            Model(names=names, context_length=settings.max_model_len or 0)
            for names in deployment.models
        ]
        for model in unknown[1:]:
            model.parent = deployment.name
        for model in unknown:
            model.load_time.GetCurrentTime()
        each = (settings.max_running or CPU_MAX_RUNNING) + settings.max_waiting
        self._members.append(
            stand_in := StandIn(known or unknown, settings, each * deployment.workers)
        )
        return stand_in

    def new_notice(self, deployment: Deployment) -> StandIn:
        """A stand-in with no models. It gets no calls, and health checks do not count it."""
        self._members.append(notice := StandIn([], self._internal(deployment), capacity=0))
        return notice

    async def switch(
        self, arriving: Sequence[Member], leaving: Sequence[Member], retired: Iterable[str] = ()
    ) -> None:
        """No call is refused on the way.

        The leaving members are first marked as superseded, so each caller turns to the arriving
        members as soon as it sees them. Only then are the leaving members told to go.
        """
        await until(lambda: self.gateway)
        retired, retired_at = list(retired), 0.0

        async def retire() -> None:
            nonlocal retired_at
            while leaving and not await self._listings.retire(
                [m.address for m in leaving], retired
            ):
                await asyncio.sleep(_RETIRE_AGAIN_SECONDS)
            retired_at = time.monotonic()

        await retire()
        for member in arriving:
            await member.join()
        while not self._gateway_has_seen(arriving, leaving):
            await asyncio.sleep(POLL_SECONDS)
            if time.monotonic() - retired_at > _RETIRE_AGAIN_SECONDS:
                await retire()
        if leaving:
            await asyncio.sleep(_OTHER_WATCHERS_SECONDS)
        for member in leaving:
            member.leave()

    async def close(self) -> None:
        self._listings.close()
        await asyncio.gather(*(m.close() for m in self._members if isinstance(m, StandIn)))

    def _gateway_has_seen(self, arriving: Sequence[Member], leaving: Sequence[Member]) -> bool:
        """A worker that has just crashed is not waited for: it is restarted like any other."""
        assert self.gateway
        staying = self.gateway.workers
        awaited = (member for member in arriving if member.running and not member.leaving)
        arrived = all(member.address in staying for member in awaited)
        return arrived and staying.isdisjoint(member.address for member in leaving)

    def _internal(self, deployment: Deployment) -> WorkerSettings:
        return replace(deployment.settings, **INTERNAL, registry=self._registry, supervised=True)

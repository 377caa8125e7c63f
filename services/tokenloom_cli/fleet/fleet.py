"""The models of `serve`, and the transaction that changes them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack

from tokenloom_cli.config.deployments import Deployment
from tokenloom_cli.fleet.replica import Replica
from tokenloom_cli.fleet.roster import Member, Roster, until
from tokenloom_cli.fleet.served import Served
from tokenloom_service.process import ServiceError

Report = Callable[[str], None]


class Fleet:
    def __init__(self, roster: Roster) -> None:
        self.models: dict[str, Served] = {}
        self._roster = roster

    def start(self, deployments: Sequence[Deployment]) -> None:
        """Each model loads by itself, so one that fails takes no other down."""
        self.models = {each.name: self._served(each) for each in deployments}
        for served in self.models.values():
            served.start()

    def tend(self) -> None:
        self._roster.tend()
        for served in self.models.values():
            served.tend()

    def stop(self) -> None:
        for served in self.models.values():
            served.stop()

    async def apply(
        self, wanted: Sequence[Deployment], report: Report, outdated: Callable[[], bool]
    ) -> None:
        """Loads all that is new, unlisted, and then switches to it. On an error, nothing changed.

        It gives up loading once `outdated` is true.
        """
        kept = {d.name for d in wanted if (s := self.models.get(d.name)) and s.deployment == d}
        changed = [each for each in wanted if each.name not in kept]
        old = [served for name, served in self.models.items() if name not in kept]
        if not (changed or old):
            report("nothing has changed")
            return
        for line in self._describe(wanted, changed):
            report(line)
        staged: dict[str, list[Replica]] = {each.name: [] for each in changed}
        for served in old:
            served.kept_awake = True
        try:
            self._stage(wanted, changed, old, staged)
            await _await_loaded(staged, report, outdated)
            async with AsyncExitStack() as locks:
                for served in old:
                    await locks.enter_async_context(served.switching)
                await self._switch(wanted, old, staged, report)
        finally:
            for served in old:
                served.kept_awake = False
            for replica in (replica for replicas in staged.values() for replica in replicas):
                replica.leave()
        self._rebalance_cores(report)

    async def retry_failed(self, report: Report, outdated: Callable[[], bool]) -> list[Served]:
        """Returns the models that fail again. They were broken before, so they block no change."""
        failed = [served for served in self.models.values() if served.failure]
        await until(lambda: all(served.settled for served in failed))
        for served in failed:
            report(f"trying {served.deployment.name} again")
            served.start()
        await until(lambda: all(served.settled for served in failed) or outdated())
        return [served for served in failed if served.failure]

    def _stage(
        self,
        wanted: Sequence[Deployment],
        changed: Sequence[Deployment],
        old: Sequence[Served],
        staged: dict[str, list[Replica]],
    ) -> None:
        for each in changed:
            if each.fault:
                raise ServiceError(f"{each.name} could not be loaded: {each.fault}")
        reused = [replica for each in changed for replica in self._reusable(each)]
        replaced = [r for served in old for r in served.replicas if r not in reused]
        for each in filter(self._stays_loaded, changed):
            neighbours = _sharing(each, filter(self._stays_loaded, wanted))
            for _ in range(each.workers - len(self._reusable(each))):
                staged[each.name].append(self._roster.start_replica(each, neighbours, replaced))

    async def _switch(
        self,
        wanted: Sequence[Deployment],
        old: Sequence[Served],
        staged: dict[str, list[Replica]],
        report: Report,
    ) -> None:
        """Empties `staged`, whose workers are then the new models' own."""
        retired = _names(served.deployment for served in old) - _names(wanted)
        arriving: list[Member] = []
        models = {}
        for each in wanted:
            before = self.models.get(each.name)
            if before and before not in old:
                models[each.name] = before
                continue
            served, new = self._served(each), staged.pop(each.name)
            served.replicas = self._reusable(each)[: each.workers - len(new)] + new
            if before and before.deployment.loads_like(each):
                served.known = before.known
            arriving += new if served.replicas else [served.new_stand_in()]
            models[each.name] = served
        staying = [member for served in models.values() for member in served.members]
        leaving = [member for served in old for member in served.members if member not in staying]
        for served in old:
            served.stop()
        self.models = models
        await self._roster.switch(arriving, leaving, retired)
        if count := sum(isinstance(member, Replica) for member in leaving):
            report(f"switched over. Old workers ({count}) exit as their streams end or move")

    def _describe(
        self, wanted: Sequence[Deployment], changed: Sequence[Deployment]
    ) -> Iterator[str]:
        for each in changed:
            later = "" if self._stays_loaded(each) else ", to be loaded when it is asked for"
            if not (before := self.models.get(each.name)):
                yield f"adding {each.name}{later}"
            elif before.deployment.loads_like(each):
                yield f"changing the workers or idle_timeout of {each.name}"
            else:
                why = "settings" if before.deployment.settings != each.settings else "files"
                yield f"replacing {each.name}, whose {why} have changed{later}"
            if each.note:
                yield f"note: {each.note}"
        names = _names(wanted)
        for served in self.models.values():
            yield from (f"removing {m[0]}" for m in served.deployment.models if m[0] not in names)

    def _rebalance_cores(self, report: Report) -> None:
        crowded = []
        for name, served in self.models.items():
            neighbours = self._neighbours(served.deployment)
            for replica in served.replicas:
                own = replica.settings
                if own.neighbours < neighbours and own.upstream is None and not own.threads:
                    crowded.append(name)
                replica.share_with(neighbours)
        if crowded:
            report(
                f"note: the workers of {', '.join(dict.fromkeys(crowded))} keep the cores and "
                "memory that they started with, until `tokenloom drain MODEL --wait` restarts them"
            )

    def _served(self, deployment: Deployment) -> Served:
        return Served(deployment, self._roster, self._neighbours)

    def _neighbours(self, deployment: Deployment) -> int:
        loaded = (s.deployment for s in self.models.values() if s.replicas or s.loading)
        return _sharing(deployment, loaded)

    def _stays_loaded(self, deployment: Deployment) -> bool:
        before = self.models.get(deployment.name)
        return not deployment.idle_seconds or bool(before and before.replicas)

    def _reusable(self, deployment: Deployment) -> list[Replica]:
        before = self.models.get(deployment.name)
        alike = before and before.deployment.loads_like(deployment)
        return before.replicas[: deployment.workers] if before and alike else []


async def _await_loaded(
    staged: dict[str, list[Replica]], report: Report, outdated: Callable[[], bool]
) -> None:
    def is_ready_or_failed(name: str) -> bool:
        return all(r.running for r in staged[name]) or any(r.failure for r in staged[name])

    def has_died(name: str) -> bool:
        return name not in loading and not all(replica.running for replica in staged[name])

    loading = [name for name, replicas in staged.items() if replicas]
    if loading:
        report(f"loading {', '.join(loading)}")
    while loading and not outdated():
        await until(
            lambda: (
                outdated() or any(map(is_ready_or_failed, loading)) or any(map(has_died, staged))
            )
        )
        if dead := next(filter(has_died, staged), None):  # a switch would leave it with no worker
            raise ServiceError(
                f"a new worker of {dead} died while others loaded, perhaps for lack of memory"
            )
        for name in list(filter(is_ready_or_failed, loading)):
            if failure := next(filter(None, (r.failure for r in staged[name])), None):
                raise ServiceError(f"{name} could not be loaded: {failure}")
            loading.remove(name)
            report(f"{name} is ready")
    if outdated():
        raise ServiceError("a later reload has taken this one's place")


def _sharing(deployment: Deployment, loaded: Iterable[Deployment]) -> int:
    """How many workers share this machine's cores, or else the same upstream server."""
    upstream = deployment.settings.upstream
    return max(1, sum(each.workers for each in loaded if each.settings.upstream == upstream))


def _names(deployments: Iterable[Deployment]) -> set[str]:
    return {name for each in deployments for names in each.models for name in names}

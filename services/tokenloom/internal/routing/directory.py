"""Merges the registries' snapshots into one view of the workers."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tokenloom._errors import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.routes import Route
from tokenloom.internal.rpc import failures
from tokenloom.v1.model_pb2 import Model
from tokenloom.v1.registry_pb2 import (
    STAND_IN_FAILED,
    WORKER_STATE_DRAINING,
    WatchResponse,
    Worker,
)

_REMEMBERED_NAMES = 4096


def capability_count(model: Model) -> int:
    """A model is described by its most capable replica, since requests are routed there."""
    return len(model.capabilities)


def is_leaving(worker: Worker) -> bool:
    return worker.superseded or worker.state == WORKER_STATE_DRAINING


def names_of(workers: Iterable[Worker]) -> set[str]:
    return {name for worker in workers for model in worker.models for name in model.names}


@dataclass
class _Source:
    workers: dict[str, Worker] = field(default_factory=dict)
    retired: frozenset[str] = frozenset()
    connected: bool = True
    warm: bool = False
    is_gateway: bool = False


class Directory:
    def __init__(self) -> None:
        self.settled = False  # some registry has given a complete list
        self.retired: frozenset[str] = frozenset()  # removed on purpose, and so unknown
        self._routes: dict[tuple[str, str], Route] = {}  # by worker id and gateway
        self._sources: dict[str, _Source] = {}
        self._errors: dict[str, TokenloomError] = {}
        self._names_seen: dict[str, None] = {}
        self._pausing: set[str] = set()

    @property
    def routes(self) -> Collection[Route]:
        return self._routes.values()

    @property
    def has_models(self) -> bool:
        """The listing that tells of a model's first load has none."""
        return any(route.worker.models for route in self.routes)

    @property
    def heard(self) -> bool:
        return bool(self._sources)

    @property
    def refused(self) -> bool:
        return bool(self._errors) and not self.heard

    def take_snapshot(self, address: str, snapshot: WatchResponse) -> None:
        source = self._sources.setdefault(address, _Source())
        listed = {worker.id: worker for worker in (*snapshot.workers, *snapshot.first_loads)}
        source.workers = source.workers | listed if snapshot.warming else listed
        source.connected, source.warm = True, not snapshot.warming
        source.is_gateway = snapshot.from_gateway
        source.retired = frozenset(snapshot.retired_names)
        self.settled |= source.warm
        self._errors.pop(address, None)
        self._merge()

    def lose(self, address: str, error: TokenloomError) -> bool:
        """Returns whether the registry had been connected."""
        self._errors[address] = error
        source = self._sources.get(address)
        if source is None or not source.connected:
            return False
        source.connected = source.warm = False
        self._merge()
        return True

    def keep_pausing(self, pausing: set[str]) -> bool:
        """Keeps these workers past their leases, while no listed one serves their model.

        Returns whether the set has changed.
        """
        if changed := pausing != self._pausing:
            self._pausing = pausing
            self._merge()
        return changed

    def unreachable(self) -> TokenloomError:
        """Why no registry has answered."""
        for error in self._errors.values():
            if not error.retryable:
                return error
        causes = "; ".join(map(str, self._errors.values())) or "none has answered yet"
        return Reason.NO_REGISTRY.error(f"cannot reach a registry or gateway: {causes}")

    def models(self) -> list[Model]:
        by_name: dict[str, Model] = {}
        listed = [(route, model) for route in self.routes for model in route.worker.models]
        served = [m for r, m in self._current(listed) if r.worker.stand_in != STAND_IN_FAILED]
        for model in sorted(served, key=capability_count, reverse=True):
            if model.names[0] not in by_name:
                by_name[model.names[0]] = Model()
                by_name[model.names[0]].CopyFrom(model)
            names = by_name[model.names[0]].names
            names.extend([name for name in model.names if name not in names])
        return [by_name[name] for name in sorted(by_name)]

    def replicas(self, name: str) -> dict[Route, Model]:
        """The workers that serve a model, at least one. An empty name means the only model."""
        listed = [(route, model) for route in self.routes for model in route.models_named(name)]
        found = dict(self._current(listed, name))
        if not (found or name):  # the only model is being renamed, and its successor is unlisted
            found = {r: m for r, m in listed if r.worker.state != WORKER_STATE_DRAINING}
        if not found:
            raise self._missing(name)
        main_names = {model.names[0] for model in found.values()}
        if len(main_names) == 1 or len({m.model_fingerprint for m in found.values()}) == 1:
            return found
        if name in main_names:
            return {route: model for route, model in found.items() if model.names[0] == name}
        problem = f"{failures.quoted(name)} is ambiguous" if name else "is required"
        raise failures.invalid("model", f"{problem}; name one of: {', '.join(sorted(main_names))}")

    def _current(
        self, listed: list[tuple[Route, Model]], name: str = ""
    ) -> list[tuple[Route, Model]]:
        """Leaves out replicas whose `name` (if empty, any name) was taken over or retired."""
        if not any(route.worker.stand_in or is_leaving(route.worker) for route, _ in listed):
            return listed
        staying = [(route, model) for route, model in listed if not is_leaving(route.worker)]
        loaded = {model.names[0] for route, model in staying if not route.worker.stand_in}
        taken = self.retired.union(*(model.names for _, model in staying))

        def is_current(route: Route, model: Model) -> bool:
            if is_leaving(route.worker):
                return taken.isdisjoint([name] if name else model.names)
            return not (route.worker.stand_in and model.names[0] in loaded)

        return [entry for entry in listed if is_current(*entry)]

    def _missing(self, name: str) -> TokenloomError:
        if not self.heard:
            return self.unreachable()
        if not (self.has_models or name in self.retired):
            return Reason.NO_WORKERS.error("no worker is registered")
        if name in self._names_seen:  # not NOT_FOUND: its worker is probably restarting
            return Reason.NO_WORKERS.error(f"no worker serves {name} at the moment")
        return failures.unknown_model(name, [model.names[0] for model in self.models()])

    def _merge(self) -> None:
        # A lost registry's last snapshot counts until another registry has a complete list.
        if any(source.warm for source in self._sources.values()):
            self._sources = {a: source for a, source in self._sources.items() if source.connected}
        newest: dict[tuple[str, str], Worker] = {}
        for address, source in self._sources.items():
            for worker in source.workers.values():
                key = (worker.id, address if source.is_gateway else "")
                if key not in newest or worker.report_number > newest[key].report_number:
                    newest[key] = worker
        direct = (route.worker for route in self.routes if not route.gateway)
        if kept := [worker for worker in direct if worker.id in self._pausing]:
            served = names_of(newest.values())
            for worker in kept:
                if any(model.names[0] not in served for model in worker.models):
                    newest[worker.id, ""] = worker
        # A worker gets a route through each gateway, unless it has a direct route.
        self._routes = {
            (id_, gateway): self._route(worker, gateway)
            for (id_, gateway), worker in newest.items()
            if not gateway or (id_, "") not in newest
        }
        self.retired = frozenset().union(*(source.retired for source in self._sources.values()))
        if self.retired:  # another registry may have missed a name's return
            staying = (route.names for route in self.routes if not is_leaving(route.worker))
            self.retired = self.retired.difference(*staying)
            for name in self.retired:
                self._names_seen.pop(name, None)

    def _route(self, worker: Worker, gateway: str) -> Route:
        route = self._routes.get((worker.id, gateway))
        if route is None:
            route = Route(worker, gateway)
            route.take_report(worker)
            self._names_seen.update((name, None) for m in worker.models for name in m.names)
            while len(self._names_seen) > _REMEMBERED_NAMES:
                del self._names_seen[next(iter(self._names_seen))]
        elif route.worker.report_number != worker.report_number:
            route.take_report(worker)
        elif worker.superseded:  # the registry sets it between reports
            route.worker = worker
        return route

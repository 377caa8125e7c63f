"""Chooses a replica: one with the input cached or the adapter loaded, unless it is much busier."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenloom.internal.routing.prefixes import SHORTEST_USEFUL_BYTES, Prefix, RecentPrefixes
from tokenloom.v1.model_pb2 import CAPABILITY_RESUME, Model
from tokenloom.v1.registry_pb2 import Worker

# How many more generations than the idlest replica a cached prefix is worth.
_LEAST_SLACK, _MAX_SLACK, _BYTES_PER_SLACK = 2, 8, 512
_ADAPTER_SLACK = 4  # the same, for a loaded adapter


@dataclass(eq=False)
class Route:
    """One worker as this client knows it."""

    worker: Worker
    gateway: str = ""  # the address of the gateway that it is reached through, if any
    own_calls: int = 0
    # The reported load less `own_calls`. Our own count is more recent than any report.
    others_calls: int = 0
    last_chosen: int = 0
    reported_prefixes: frozenset[int] | None = None
    own_prefixes: RecentPrefixes = field(default_factory=lambda: RecentPrefixes(128))
    # Adapters that our calls used before the latest report, and since. The report may lack both.
    own_adapters: tuple[set[int], set[int]] = field(default_factory=lambda: (set(), set()))
    _model_indexes: dict[str, int] | None = None  # in `worker.models`, by name

    @property
    def address(self) -> str:
        return self.gateway or self.worker.address

    @property
    def endpoint(self) -> str:
        """Names the process at `address`: a restarted worker is a new endpoint."""
        return self.gateway or self.worker.id

    @property
    def resumes(self) -> bool:
        return any(CAPABILITY_RESUME in model.capabilities for model in self.worker.models)

    @property
    def load(self) -> int:
        return self.own_calls + self.others_calls

    @property
    def full(self) -> bool:
        return 0 < self.worker.load.max_running <= self.load

    @property
    def names(self) -> Mapping[str, int]:
        """Each name that the worker serves, with its model's index in `worker.models`."""
        if self._model_indexes is None:
            named = [list(model.names) for model in self.worker.models]
            aliases = {name: place for place, names in enumerate(named) for name in names[1:]}
            self._model_indexes = aliases | {names[0]: place for place, names in enumerate(named)}
        return self._model_indexes

    def models_named(self, name: str) -> Sequence[Model]:
        """One or none. An empty name means the first, which is the base of any others."""
        if not name:
            return self.worker.models[:1]
        return [self.worker.models[self.names[name]]] if name in self.names else []

    def take_report(self, worker: Worker) -> None:
        load = worker.load
        # A worker's adapters are fixed, and may be a thousand. A gateway may show other ones.
        if self.gateway or not 1 < len(worker.models) == len(self.worker.models):
            self._model_indexes = None
        self.own_adapters = self.own_adapters[1], set()
        self.worker, self.reported_prefixes = worker, None
        self.others_calls = max(0, load.running + load.waiting + load.paused - self.own_calls)

    def cached_bytes(self, prefixes: Sequence[Prefix]) -> int:
        if self.reported_prefixes is None:
            self.reported_prefixes = frozenset(self.worker.load.recent_prefixes)
        for length, checksum in reversed(prefixes):
            if checksum in self.reported_prefixes or checksum in self.own_prefixes.checksums:
                return length
        return 0

    def has_loaded(self, adapter: int) -> bool:
        return any(
            adapter in known for known in (*self.own_adapters, self.worker.load.loaded_adapters)
        )


def choose_route(
    routes: Sequence[Route], prefixes: Sequence[Prefix], adapter: int | None = None
) -> Route:
    """`adapter` is the checksum of the request's model, if that model is an adapter."""
    idlest = min(routes, key=lambda route: (route.full, route.load, route.last_chosen))
    chosen = idlest
    # The tie-break depends on the request alone, so gateways agree before any report tells them.
    heads = (p.checksum for p in prefixes if p.length >= SHORTEST_USEFUL_BYTES)
    head = next(heads, None) if adapter is None else adapter
    if len(routes) > 1 and head is not None:
        cached = {route: route.cached_bytes(prefixes) for route in routes}
        loaded = {route for route in routes if adapter is not None and route.has_loaded(adapter)}
        worthwhile = [r for r in routes if _worth_the_wait(r, cached[r], r in loaded, idlest)]
        chosen = min(
            worthwhile, key=lambda r: (-cached[r], r not in loaded, r.load, _rendezvous(r, head))
        )
    if adapter is not None:
        chosen.own_adapters[1].add(adapter)
    chosen.last_chosen = max(route.last_chosen for route in routes) + 1
    chosen.own_prefixes.add(prefixes)
    return chosen


def _worth_the_wait(route: Route, cached_bytes: int, has_adapter: bool, idlest: Route) -> bool:
    if route.full and not idlest.full:
        return False
    slack = min(_MAX_SLACK, _LEAST_SLACK + cached_bytes // _BYTES_PER_SLACK) if cached_bytes else 0
    slack = max(slack, _ADAPTER_SLACK * has_adapter)
    return route.load <= idlest.load + (slack and slack + idlest.load // 4)


def _rendezvous(route: Route, checksum: int) -> bytes:
    return hashlib.blake2b(f"{route.worker.id} {checksum}".encode(), digest_size=8).digest()

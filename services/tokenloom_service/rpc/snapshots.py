"""Feeds Watch streams, for the registry and for the gateway."""

import asyncio
from collections.abc import AsyncIterator, Callable

from tokenloom.v1.registry_pb2 import WatchResponse

# A snapshot costs both ends in proportion to its workers, so a large mesh gets fewer.
_SHORTEST_PAUSE_SECONDS, _PAUSE_SECONDS_PER_WORKER, _LONGEST_PAUSE_SECONDS = 0.1, 0.001, 1.0


class SnapshotFeed:
    """Builds a snapshot when one is needed, and once for all watchers."""

    def __init__(self, build: Callable[[], WatchResponse]) -> None:
        self._build = build
        self._snapshot: WatchResponse | None = None
        self._changed = asyncio.Event()
        self._closed = False

    def changed(self) -> None:
        self._snapshot = None
        self._changed.set()
        self._changed = asyncio.Event()

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def watch(self) -> AsyncIterator[WatchResponse]:
        while not self._closed:
            changed = self._changed
            if self._snapshot is None:
                self._snapshot = _with_first_loads_apart(self._build())
            pause = len(self._snapshot.workers) * _PAUSE_SECONDS_PER_WORKER
            yield self._snapshot
            await asyncio.sleep(min(max(pause, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
            await changed.wait()


def _with_first_loads_apart(snapshot: WatchResponse) -> WatchResponse:
    """Among the workers, one would turn an older client's `no_workers` into `model_not_found`."""
    for index, worker in reversed(list(enumerate(snapshot.workers))):
        if worker.HasField("loading") and not worker.models:
            snapshot.first_loads.append(worker)
            del snapshot.workers[index]
    return snapshot

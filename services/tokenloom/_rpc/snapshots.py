"""Feeds Watch streams, for the registry and for the gateway."""

import asyncio
from collections.abc import AsyncIterator, Callable

from tokenloom.v1.registry_pb2 import WatchResponse

COALESCE_SECONDS = 0.1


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
                self._snapshot = self._build()
            yield self._snapshot
            await asyncio.sleep(COALESCE_SECONDS)
            await changed.wait()

"""Which adapters are in memory: each comes at its first use, and leaves when it has been idle."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.prefixes import adapter_checksum
from tokenloom.internal.rpc import failures
from tokenloom_service.findings import CHECKPOINT, Fault, Finding
from tokenloom_worker.fairness import Owner
from tokenloom_worker.host.runtime import TICK_SECONDS
from tokenloom_worker.host.threads import FairPool, Ticket
from tokenloom_worker.loading.loaded import LoadedModel, ServedAdapter
from tokenloom_worker.resources import GIB

log = logging.getLogger(__name__)

IDLE_SECONDS = 300
MAX_IDLE_BYTES = GIB  # beyond this, the longest idle leave at once
# Shares of the memory that is available at the start. Only resumed streams and a caller's first
# adapter may go past the usual share, so that one caller cannot lock the others out.
USUAL_SHARE, UTMOST_SHARE = 1 / 4, 3 / 8


@dataclass(eq=False)
class Adapter:
    served: ServedAdapter
    model: LoadedModel  # the base, under the adapter's description
    users: int = 0
    loaded_for: str = ""  # a caller
    loading: asyncio.Future[Any] | None = None  # its result is what a Chunk carries


class Adapters:
    """Lives on the event loop. A sequence has its own reference, so no step loses its weights."""

    def __init__(self, base: LoadedModel, available_bytes: int) -> None:
        self._available_bytes = available_bytes
        self._backend = base.backend
        self._threads = FairPool("adapter")
        adapters = [Adapter(served, _as_model(served, base)) for served in base.adapters]
        self._by_name = {name: one for one in adapters for name in one.model.info.names}
        self._ticks = 0
        self._idle: dict[Adapter, int] = {}  # since which tick, the longest idle first
        self._idle_bytes = 0
        self.loaded: dict[Adapter, int] = {}  # or being loaded. With their checksums

    def named(self, name: str) -> Adapter | None:
        return self._by_name.get(name)

    def hold(self, adapter: Adapter) -> None:
        adapter.users += 1
        self._end_idleness(adapter)

    def release(self, adapter: Adapter) -> None:
        adapter.users -= 1
        if adapter.users:
            return
        if adapter.loading and adapter.loading.done():
            self._idle[adapter] = self._ticks
            self._idle_bytes += adapter.served.size
            self._unload_idle()
        elif adapter.loading:
            adapter.loading.cancel()
            self._unload(adapter)

    async def weights(self, adapter: Adapter, owner: Owner, resumed: bool = False) -> Any:
        """Loads the weights if need be. Call `hold` first."""
        if not adapter.loading:
            self._make_room(adapter, owner.caller, resumed)
            adapter.loaded_for = owner.caller
            ticket = Ticket(owner, adapter.served.size, resumed=resumed)
            adapter.loading = self._threads.run(ticket, partial(self._load, adapter.served))
            adapter.loading.add_done_callback(partial(self._unload_if_failed, adapter))
            self.loaded[adapter] = adapter_checksum(adapter.model.info)
        return await asyncio.shield(adapter.loading)

    def tick(self) -> None:
        self._ticks += 1
        self._unload_idle()

    def close(self) -> None:
        self._threads.close()

    def _make_room(self, adapter: Adapter, caller: str, resumed: bool) -> None:
        """Hundreds of requests may wait, each with an adapter, and together outgrow the memory."""
        in_use = [other for other in self.loaded if other not in self._idle]
        has_one = any(other.loaded_for == caller for other in in_use)
        limit = self._available_bytes * (USUAL_SHARE if has_one and not resumed else UTMOST_SHARE)
        needed = sum(one.served.size for one in (adapter, *in_use))
        if in_use and needed > limit:
            raise failures.overloaded(
                f"the adapter {adapter.model.info.names[0]} does not fit beside those in use, "
                f"for which a worker has {limit / GIB:.3g} GiB"
            )
        while self._idle and needed + self._idle_bytes > limit:
            self._unload(next(iter(self._idle)))

    def _load(self, served: ServedAdapter) -> Any:
        assert self._backend.adapters
        name, started = served.info.names[0], time.monotonic()
        try:
            weights = self._backend.adapters.load(served.read())
        except (Fault, MemoryError, OSError) as error:
            cause = "out of memory" if isinstance(error, MemoryError) else error
            log.error("%s", message := f"the adapter {name} cannot be loaded: {cause}")
            raise Reason.ADAPTER_UNAVAILABLE.error(message) from None
        log.debug("loaded the adapter %s in %.2f s", name, time.monotonic() - started)
        return weights

    def _unload_if_failed(self, adapter: Adapter, loading: asyncio.Future[Any]) -> None:
        failed = loading.cancelled() or loading.exception()
        if loading is adapter.loading and failed:
            self._unload(adapter)  # so the next request tries again

    def _unload(self, adapter: Adapter) -> None:
        self._end_idleness(adapter)
        del self.loaded[adapter]
        adapter.loading = None

    def _end_idleness(self, adapter: Adapter) -> None:
        if self._idle.pop(adapter, None) is not None:
            self._idle_bytes -= adapter.served.size

    def _unload_idle(self) -> None:
        while self._idle:
            adapter, since = next(iter(self._idle.items()))
            is_stale = (self._ticks - since) * TICK_SECONDS >= IDLE_SECONDS
            # An adapter that alone exceeds the limit must still stay between two requests.
            if not (is_stale or (self._idle_bytes > MAX_IDLE_BYTES and len(self._idle) > 1)):
                return
            self._unload(adapter)


def _as_model(served: ServedAdapter, base: LoadedModel) -> LoadedModel:
    cause = f"with the adapter {served.info.names[0]}, {base.non_finite.message}"
    remedy = "Run `tokenloom doctor` on the adapter."
    return replace(base, info=served.info, non_finite=Finding("adapter", cause, remedy, CHECKPOINT))

"""Chooses a worker's standby, and another when that one fails."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable

from tokenloom import TokenloomError
from tokenloom.v1.model_pb2 import Model
from tokenloom.v1.registry_pb2 import Worker
from tokenloom_worker.host.peers import Peers
from tokenloom_worker.runtimes.native.standby.link import StandbyLink
from tokenloom_worker.runtimes.pipeline.served import adapter_id

log = logging.getLogger(__name__)

_LOOK_SECONDS, _DRAINING_LOOK_SECONDS = 2.0, 0.2  # between looks at the registry, with no standby
_SET_ASIDE_SECONDS = 30.0


class StandbyChoice:
    def __init__(self, model: Model, adapters: Iterable[Model] = ()) -> None:
        self.peers: Peers | None = None
        self.link: StandbyLink | None = None
        # True if the last look found replicas, or failed, and no replica could stand by.
        self.none_is_able = False
        self._model = model
        self._adapter_ids = set(map(adapter_id, adapters))
        self._looked_at = -math.inf
        self._failed_at: dict[str, float] = {}  # by worker id
        self._told = ""

    async def find(self, draining: bool) -> StandbyLink | None:
        """During a drain any replica will do, as it can compute the blocks that it cannot take."""
        now, pause = time.monotonic(), _DRAINING_LOOK_SECONDS if draining else _LOOK_SECONDS
        if self.link or not self.peers or now - self._looked_at < pause:
            return self.link
        replicas = await asyncio.to_thread(self.peers.replicas, self._model)
        self._looked_at = now = time.monotonic()
        self._failed_at = {
            w: at for w, at in self._failed_at.items() if now - at < _SET_ASIDE_SECONDS
        }
        for worker in sorted(replicas or (), key=self._adapters_missing):
            same_bits = any(m.numerics_id == self._model.numerics_id for m in worker.models)
            if (same_bits or draining) and worker.id not in self._failed_at:
                self.link = StandbyLink(worker, self.peers.dial(worker))
                break
        self.none_is_able = draining and not self.link and replicas != []
        return self.link

    def lacks(self, adapter: str) -> bool:
        """Whether the standby could not resume a stream on that adapter."""
        return bool(adapter and self.link and adapter not in self.link.adapter_ids)

    def confirm(self) -> None:
        """Logs the standby once it has answered, so that a dead standby is logged only once."""
        assert self.link
        self._tell(logging.INFO, f"{self.link.worker.address} stands by for long contexts")

    def forgive(self) -> None:
        self._failed_at.clear()

    def set_aside(self, error: TokenloomError) -> None:
        assert self.link
        worker = self.link.worker
        self._tell(logging.WARNING, f"{worker.address} cannot stand by for long contexts: {error}")
        self._failed_at[worker.id] = time.monotonic()
        self.release()

    def release(self) -> None:
        """The next `find` chooses afresh, so the ring follows the workers that come and go."""
        if self.link:
            self.link.close()
            self.link, self._looked_at = None, -math.inf

    def _adapters_missing(self, worker: Worker) -> int:
        return len(self._adapter_ids.difference(map(adapter_id, worker.models)))

    def _tell(self, level: int, news: str) -> None:
        if news != self._told:
            self._told = news
            log.log(level, "%s", news)

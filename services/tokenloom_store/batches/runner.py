"""Takes the batches that no replica holds and that this one can serve, and runs them."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress

from tokenloom import TokenloomError
from tokenloom_store.batches import leases
from tokenloom_store.batches.dispatcher import Dispatcher
from tokenloom_store.batches.job import Job
from tokenloom_store.batches.leases import LEASE_SECONDS, LeaseLost, Orphan
from tokenloom_store.database.database import Database

log = logging.getLogger(__name__)

MAX_RUNNING = 4  # of one owner, on one replica

_SEARCH_SECONDS = 1
_CUT_OFF_SECONDS = 10


class BatchRunner:
    def __init__(self, database: Database) -> None:
        self.dispatcher = Dispatcher()
        self._database = database
        self._owners: dict[str, str] = {}  # by the id of a batch that runs here
        # One input at a time, so that the database's other reading threads stay free for callers.
        self._parsing = asyncio.Lock()
        self._should_search = asyncio.Event()
        self._failing_since: float | None = None

    @property
    def is_cut_off(self) -> bool:
        """Whether the database has been away for so long that another replica may do better."""
        since = self._failing_since
        return since is not None and time.monotonic() > since + _CUT_OFF_SECONDS

    def search_now(self) -> None:
        self._should_search.set()

    async def keep_running(self) -> None:
        async with asyncio.TaskGroup() as jobs:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SEARCH_SECONDS):
                        await self._should_search.wait()
                self._should_search.clear()
                if self.dispatcher.gateways:
                    with suppress(TokenloomError):
                        await self._take_orphans(jobs)
                else:
                    self._failing_since = None

    async def _take_orphans(self, jobs: asyncio.TaskGroup) -> None:
        self._failing_since = self._failing_since or time.monotonic()
        orphans = await self._database.read(leases.orphans)
        self._failing_since = None
        running = Counter(self._owners.values())
        for orphan in orphans:
            # A batch that only has to be closed does not wait behind those that run for hours.
            room = MAX_RUNNING * (2 if orphan.must_stop else 1)
            if running[orphan.owner] >= room or orphan.id in self._owners:
                continue
            if self._can_serve(orphan) and (
                lease := await self._database.write(leases.take, orphan.id)
            ):
                self._owners[orphan.id] = orphan.owner
                running[orphan.owner] += 1
                job = Job(self._database, self.dispatcher, self._parsing, lease)
                jobs.create_task(self._run(orphan.id, job))

    def _can_serve(self, orphan: Orphan) -> bool:
        """Meshes on one machine share the default file, and may differ in models and keys."""
        if not orphan.needs_answers:
            return True
        if (served := self.dispatcher.models_for(orphan.owner)) is None:
            return False
        return not orphan.awaited_models or not served.isdisjoint(orphan.awaited_models)

    async def _run(self, id_: str, job: Job) -> None:
        try:
            await job.run()
        except LeaseLost:
            pass
        except Exception:  # one batch must not end the store, on every replica in turn
            log.exception("batch %s failed, and will be tried again", id_)
            await asyncio.sleep(15 * LEASE_SECONDS)
        finally:
            del self._owners[id_]
            self.search_now()

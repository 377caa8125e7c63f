"""Runs this replica's background responses, and takes over those of replicas that have gone."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import sqlalchemy as sa

from tokenloom import TokenloomError
from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.v1.generate_pb2 import Start
from tokenloom.v1.store_pb2 import FollowResponseResponse as Page
from tokenloom.v1.store_pb2 import StoredResponse
from tokenloom_store.database.database import Database
from tokenloom_store.responses import leases
from tokenloom_store.responses.job import PATIENCE_SECONDS, Job
from tokenloom_store.responses.leases import LEASE_SECONDS, Lease

_SAVE_SECONDS = 0.1
_SEARCH_SECONDS = 1
_POLL_SECONDS = 0.25  # for pages that another replica saves
_VERDICT_SECONDS = 3


@dataclass
class _Run:
    job: Job
    lease: Lease
    renewed_at: float = field(default_factory=time.monotonic)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class ResponseRunner:
    def __init__(self, database: Database, mesh: Mesh) -> None:
        self._database, self._mesh = database, mesh
        self._runs: dict[str, _Run] = {}
        self._has_work = asyncio.Event()

    async def create(self, owner: str, response: StoredResponse, start: Start) -> None:
        """Raises what a worker refuses at once, and IntegrityError if the id is taken."""
        await self._database.read(leases.check_room, owner)
        job = Job(self._mesh, owner, start, ())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(job.answered.wait(), _VERDICT_SECONDS)
            if refusal := job.refusal():
                raise refusal
            job.advance()
            page, expires_at = job.next_page(), self._database.expiry()

            def write(db: sa.Connection) -> Lease:
                lease = leases.create(db, owner, response, start)
                leases.renew(db, lease, page, expires_at)  # Accepted names the ignored hints
                return lease

            self._note_saved(self._add(job, await self._database.write(write)), page)
        except BaseException:
            job.stop()
            raise

    def stop(self, id_: str) -> None:
        """Another replica finds that its job has gone when it next renews the lease."""
        if run := self._runs.pop(id_, None):
            run.job.stop()
            run.changed.set()

    async def await_more_than(self, id_: str, pages: int, seconds: float) -> None:
        """Returns when there may be more pages, or after `seconds`."""
        if not (run := self._runs.get(id_)):
            await asyncio.sleep(_POLL_SECONDS)
        elif run.lease.pages <= pages:
            with suppress(TimeoutError):
                await asyncio.wait_for(run.changed.wait(), seconds)

    async def keep_saving(self) -> None:
        while True:
            await self._has_work.wait()
            await asyncio.sleep(_SAVE_SECONDS)
            with suppress(TokenloomError):  # the events wait for the database
                await self._save()
            if not self._runs:
                self._has_work.clear()

    async def keep_taking_over(self) -> None:
        while True:
            with suppress(TokenloomError):
                is_served = self._mesh.is_served
                for id_ in await self._database.read(leases.orphans, is_served, PATIENCE_SECONDS):
                    if id_ not in self._runs:
                        await self._take_over(id_)
            await asyncio.sleep(_SEARCH_SECONDS)

    async def _take_over(self, id_: str) -> None:
        if taken := await self._database.write(leases.take_over, id_):
            lease, owner, start, saved = taken
            self._add(Job(self._mesh, owner, start, saved), lease)

    def _add(self, job: Job, lease: Lease) -> _Run:
        run = self._runs[lease.id] = _Run(job, lease)
        self._has_work.set()
        return run

    async def _save(self) -> None:
        now, due = time.monotonic(), []
        for _, run in sorted(self._runs.items()):  # one order for locks, on every replica
            run.job.advance()
            if (page := run.job.next_page()) or now > run.renewed_at + LEASE_SECONDS / 4:
                due.append((run, page))
        if not due:
            return
        kept = await self._database.write(_renew_all, due, self._database.expiry())
        for (run, page), is_held in zip(due, kept, strict=True):
            run.renewed_at = now
            if is_held:
                self._note_saved(run, page)
            else:
                self.stop(run.lease.id)

    def _note_saved(self, run: _Run, page: Page | None) -> None:
        if page and page.ended_at:
            self.stop(run.lease.id)
        elif page:
            run.job.saved(page)
            run.lease.pages += 1
            run.changed.set()
            run.changed = asyncio.Event()


def _renew_all(
    db: sa.Connection, due: Sequence[tuple[_Run, Page | None]], expires_at: float
) -> list[bool]:
    return [leases.renew(db, run.lease, page, expires_at) for run, page in due]

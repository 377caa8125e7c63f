"""One batch, as the replica that holds its lease runs it."""

import asyncio
import time
from contextlib import suppress
from functools import partial

import sqlalchemy as sa

from tokenloom import TokenloomError
from tokenloom_store.batches import leases, lines, validation
from tokenloom_store.batches.backlog import Backlog
from tokenloom_store.batches.dispatcher import Dispatcher
from tokenloom_store.batches.leases import LEASE_SECONDS, Lease, Phase
from tokenloom_store.database.database import Database

_TICK_SECONDS = 0.1
_RETRY_SECONDS = 1


class Job:
    def __init__(
        self, database: Database, dispatcher: Dispatcher, parsing: asyncio.Lock, lease: Lease
    ) -> None:
        self.owner = lease.owner
        self._database, self._dispatcher, self._lease = database, dispatcher, lease
        self._parsing = parsing
        self._renewed_at = time.monotonic()
        self._read_up_to = 0  # a line's number
        self._has_read_all = False
        self._skipped_models: frozenset[str] = frozenset()

    async def run(self) -> None:
        """Until the batch ends, or this replica can do no more for it. Raises LeaseLost."""
        while self._lease.phase is Phase.VALIDATING:
            try:
                await self._validate_part()
            except TokenloomError:
                await asyncio.sleep(_RETRY_SECONDS)
        if self._lease.phase is Phase.ANSWERING:
            await self._answer()
        while self._lease.phase is Phase.FINALIZING:
            await self._step(partial(lines.move_to_files, self._database.retention_seconds))

    async def _validate_part(self) -> None:
        """Renews the lease meanwhile, or replicas would take an enormous line over in turn."""

        async def read() -> validation.Part:
            async with self._parsing:
                return await self._database.read(validation.read_part, self._lease.batch)

        reading = asyncio.create_task(read())
        try:
            while not (await asyncio.wait([reading], timeout=LEASE_SECONDS / 4))[0]:
                await self._step(lambda db, lease: None)
        finally:
            reading.cancel()
        await self._step(partial(validation.save_part, reading.result()))

    async def _answer(self) -> None:
        self._dispatcher.add(backlog := Backlog(self.owner, self._lease.batch))
        try:
            while not self._lease.must_stop:
                if (served := self._dispatcher.models_for(self.owner)) is None:
                    break
                with suppress(TokenloomError):
                    await self._refill(backlog, backlog.known_models - served)
                self._dispatcher.dispatch()
                await asyncio.sleep(_TICK_SECONDS)
                if backlog.results or time.monotonic() > self._renewed_at + LEASE_SECONDS / 4:
                    await self._save(backlog)
                if self._has_read_all and backlog.is_empty:
                    break
        finally:
            self._dispatcher.remove(backlog)
        await self._save(backlog)
        served = self._dispatcher.models_for(self.owner)
        await self._step(partial(_stop_answering, served, backlog.obstacle))

    async def _refill(self, backlog: Backlog, missing: frozenset[str]) -> None:
        """Lines for the `missing` models are skipped, so that they hold no others up."""
        if missing:
            backlog.forget(missing)
        if self._skipped_models - missing:  # a model is back
            self._read_up_to, self._has_read_all = 0, False
        self._skipped_models = missing
        if backlog.wants_more and not self._has_read_all:
            id_, after = backlog.batch_id, self._read_up_to
            if due := await self._database.read(lines.pending, id_, after, sorted(missing)):
                backlog.add(due)
                self._read_up_to = due[-1].number
            self._has_read_all = not due

    async def _save(self, backlog: Backlog) -> None:
        results = list(backlog.results)
        await self._step(partial(lines.save, results, dict(backlog.crashes)))
        backlog.saved(len(results))

    async def _step(self, work: leases.Work) -> None:
        """Waits for a database that is down or full."""
        while True:
            try:
                self._lease = await self._database.write(leases.step, self._lease, work)
            except TokenloomError:
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._renewed_at = time.monotonic()
                return


def _stop_answering(
    served: set[str] | None, obstacle: str, db: sa.Connection, lease: Lease
) -> None:
    """Goes on to finalize, or else leaves the batch to any replica that can serve it."""
    progress = lease.batch.progress
    unanswered = progress.total - progress.completed - progress.failed
    if unanswered:
        missing = [m for m in lines.note_awaited_models(db, lease) if m not in (served or ())]
        if served is None:
            obstacle = "no gateway knew its API key"
        elif missing:
            obstacle = f"no worker served {', '.join(missing)}"
        progress.obstacle = obstacle
    if unanswered and not lease.must_stop:
        lease.is_released = True
    else:
        progress.expired = bool(unanswered) and not lease.batch.cancelling_at
        progress.finalizing_at = int(time.time())

"""Which replica runs each batch.

A batch moves on in steps, each of which is one transaction. A step commits only if the batch has
had just the steps that its replica knows of, and taking a batch over counts as a step. So nothing
is saved twice, even after a commit whose outcome was lost. Clocks decide only how soon a replica
takes over.
"""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from enum import StrEnum

import sqlalchemy as sa

from tokenloom.v1 import batch_pb2 as pb
from tokenloom_store.database.tables import batches

LEASE_SECONDS = 4


class Phase(StrEnum):
    VALIDATING = "validating"
    ANSWERING = "answering"
    FINALIZING = "finalizing"
    ENDED = "ended"


class LeaseLost(Exception):
    pass


@dataclass
class Lease:
    owner: str
    batch: pb.Batch
    steps: int
    is_released: bool = False

    @property
    def phase(self) -> Phase:
        if self.batch.progress.ended_at:
            return Phase.ENDED
        if self.batch.progress.finalizing_at:
            return Phase.FINALIZING
        return Phase.ANSWERING if self.batch.progress.in_progress_at else Phase.VALIDATING

    @property
    def must_stop(self) -> bool:
        return bool(self.batch.cancelling_at) or time.time() >= self.batch.spec.deadline


@dataclass(frozen=True)
class Orphan:
    """An unfinished batch that no replica holds."""

    id: str
    owner: str
    must_stop: bool
    needs_answers: bool
    awaited_models: Sequence[str]


Work = Callable[[sa.Connection, Lease], None]


def batch_of(row: sa.RowMapping) -> pb.Batch:
    spec = pb.BatchSpec.FromString(row["spec"])
    progress = pb.BatchProgress.FromString(row["progress"])
    return pb.Batch(id=row["id"], spec=spec, progress=progress, cancelling_at=row["cancelling_at"])


def orphans(db: sa.Connection) -> list[Orphan]:
    """The oldest first."""
    now, c = time.time(), batches.c
    must_stop = (c.cancelling_at > 0) | (c.deadline <= now)
    query = sa.select(c.id, c.owner, must_stop, c.phase, c.awaited_models)
    rows = db.execute(query.where(c.expires_at.is_(None), c.held_until < now))
    found = [
        Orphan(id_, owner, bool(stops), phase == Phase.ANSWERING and not stops, models)
        for id_, owner, stops, phase, models in rows
    ]
    return sorted(found, key=lambda orphan: orphan.id)  # ORDER BY would scan the ended ones too


def take(db: sa.Connection, id_: str) -> Lease | None:
    """None if another replica was quicker."""
    now = time.time()
    is_free = batches.c.expires_at.is_(None) & (batches.c.held_until < now)
    update = batches.update().where(batches.c.id == id_, is_free)
    taken = update.values(steps=batches.c.steps + 1, held_until=now + LEASE_SECONDS)
    row = db.execute(taken.returning(batches)).mappings().first()
    return Lease(row["owner"], batch_of(row), row["steps"]) if row else None


def step(db: sa.Connection, lease: Lease, work: Work) -> Lease:
    """Renews the lease. `work` changes a copy of it, which is saved and returned."""
    update = batches.update().where(batches.c.id == lease.batch.id)
    fenced = update.where(batches.c.steps == lease.steps).values(steps=lease.steps + 1)
    if (cancelling_at := db.scalar(fenced.returning(batches.c.cancelling_at))) is None:
        raise LeaseLost
    lease = deepcopy(lease)
    lease.steps += 1
    lease.batch.cancelling_at = cancelling_at
    work(db, lease)
    held_until = 0 if lease.is_released else time.time() + LEASE_SECONDS
    progress = lease.batch.progress.SerializeToString()
    db.execute(update.values(phase=lease.phase.value, progress=progress, held_until=held_until))
    return lease

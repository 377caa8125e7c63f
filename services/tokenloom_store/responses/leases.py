"""Which replica runs each background response.

A lease that runs out lets another replica take the job over. Clocks decide only how soon: a page
is saved only by the job's present holder, under the next number, so none is ever doubled.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from tokenloom.internal.reasons import Reason
from tokenloom.v1.generate_pb2 import Start
from tokenloom.v1.store_pb2 import FollowResponseResponse as Page
from tokenloom.v1.store_pb2 import StoredResponse
from tokenloom_store.database.tables import response_jobs as jobs
from tokenloom_store.database.tables import response_pages as pages
from tokenloom_store.database.tables import response_starts as starts
from tokenloom_store.database.tables import responses
from tokenloom_store.responses import queries

LEASE_SECONDS = 4
MAX_RUNNING = 128  # of one owner


@dataclass
class Lease:
    id: str  # the response's
    holder: str
    pages: int  # saved so far


def check_room(db: sa.Connection, owner: str) -> None:
    count = sa.select(sa.func.count()).select_from(jobs).where(jobs.c.owner == owner)
    if db.execute(count).scalar_one() >= MAX_RUNNING:
        message = f"{MAX_RUNNING} background responses are unfinished, which is the limit for a key"
        raise Reason.CONCURRENCY_LIMIT_EXCEEDED.error(f"{message}. For more, use /v1/batches")


def create(db: sa.Connection, owner: str, response: StoredResponse, start: Start) -> Lease:
    """Raises IntegrityError if the id is taken."""
    check_room(db, owner)
    queries.insert(db, owner, response, expires_at=None)
    lease = Lease(response.id, secrets.token_hex(8), 0)
    job = {"response_id": lease.id, "owner": owner, "model": start.spec.model, "pages": 0}
    db.execute(jobs.insert().values(**job, holder=lease.holder, held_until=_lease_end()))
    db.execute(starts.insert().values(response_id=lease.id, start=start.SerializeToString()))
    return lease


def orphans(db: sa.Connection, is_served: Callable[[str], bool], patience: float) -> list[str]:
    """The jobs whose lease has run out, and that this replica should take.

    Meshes on one machine share the default file, so a job is first left to one that has its model.
    """
    now = time.time()
    query = sa.select(jobs.c.response_id, jobs.c.model, jobs.c.held_until)
    rows = db.execute(query.where(jobs.c.held_until < now))
    return [id_ for id_, model, until in rows if is_served(model) or now > until + patience]


def take_over(db: sa.Connection, id_: str) -> tuple[Lease, str, Start, Sequence[bytes]] | None:
    """Also gives the owner, the Start and the pages so far. None if another was quicker."""
    holder = secrets.token_hex(8)
    update = jobs.update().where(jobs.c.response_id == id_, jobs.c.held_until < time.time())
    taken = update.values(holder=holder, held_until=_lease_end()).returning(jobs.c.owner)
    if (owner := db.scalar(taken)) is None:
        return None
    start = db.execute(sa.select(starts.c.start).where(starts.c.response_id == id_)).scalar_one()
    query = sa.select(pages.c.page).where(pages.c.response_id == id_).order_by(pages.c.number)
    saved = db.scalars(query).all()
    return Lease(id_, holder, len(saved)), owner, Start.FromString(start), saved


def renew(db: sa.Connection, lease: Lease, page: Page | None, expires_at: float) -> bool:
    """Saves the page too. Returns False if the job has been taken over, cancelled or deleted."""
    held = (jobs.c.holder == lease.holder) & (jobs.c.pages == lease.pages)
    update = jobs.update().where(jobs.c.response_id == lease.id, held)
    renewal = update.values(held_until=_lease_end(), pages=lease.pages + (page is not None))
    if not db.execute(renewal).rowcount:
        return False
    if page:
        _add_page(db, lease.id, lease.pages, page, expires_at)
    return True


def end(db: sa.Connection, owner: str, id_: str, page: Page, expires_at: float) -> None:
    """Saves a last page, whoever holds the job. A response that has ended stays as it is."""
    queries.require(db, owner, id_)
    removal = jobs.delete().where(jobs.c.response_id == id_).returning(jobs.c.pages)
    if (number := db.scalar(removal)) is not None:
        _add_page(db, id_, number, page, expires_at)


def _add_page(db: sa.Connection, id_: str, number: int, page: Page, expires_at: float) -> None:
    db.execute(pages.insert().values(response_id=id_, number=number, page=page.SerializeToString()))
    if page.ended_at:
        db.execute(jobs.delete().where(jobs.c.response_id == id_))
        db.execute(starts.delete().where(starts.c.response_id == id_))
        db.execute(responses.update().where(responses.c.id == id_).values(expires_at=expires_at))


def _lease_end() -> float:
    return time.time() + LEASE_SECONDS

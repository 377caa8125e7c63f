"""Reading and writing responses. Each function is part of its caller's transaction."""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import quoted
from tokenloom.v1.store_pb2 import StoredResponse
from tokenloom_store.database.tables import response_jobs as jobs
from tokenloom_store.database.tables import response_pages as pages
from tokenloom_store.database.tables import responses

_PAGES_PER_READ = 256
_EXPIRED_PER_WRITE = 200

_INSERT = responses.insert()


def insert(db: sa.Connection, owner: str, new: StoredResponse, expires_at: float | None) -> None:
    """Raises IntegrityError if the id is taken."""
    row = {"id": new.id, "created_at": new.created_at, "request": new.request, "reply": new.reply}
    db.execute(_INSERT, {**row, "owner": owner, "expires_at": expires_at})


def replace_reply(db: sa.Connection, owner: str, new: StoredResponse) -> None:
    """A resumed stream can end differently, and its caller has read only the later ending."""
    has_reply = sa.func.length(responses.c.reply) > 0
    db.execute(responses.update().where(_is(owner, new.id), has_reply).values(reply=new.reply))


def exists(db: sa.Connection, owner: str, id_: str) -> bool:
    return db.scalar(sa.select(responses.c.id).where(_is(owner, id_))) is not None


def require(db: sa.Connection, owner: str, id_: str) -> None:
    if not exists(db, owner, id_):
        raise _not_found(id_)


def get(db: sa.Connection, owner: str, id_: str, reply_only: bool) -> StoredResponse:
    has_no_reply = sa.func.length(responses.c.reply) == 0
    request = sa.case((has_no_reply, responses.c.request)) if reply_only else responses.c.request
    query = sa.select(responses.c.created_at, responses.c.reply, request).where(_is(owner, id_))
    if (row := db.execute(query).first()) is None:
        raise _not_found(id_)
    return StoredResponse(id=id_, created_at=row[0], reply=row[1], request=row[2])


def pages_after(db: sa.Connection, owner: str, id_: str, skipped: int) -> Sequence[bytes]:
    """The next few, or none if there are no more."""
    require(db, owner, id_)
    query = sa.select(pages.c.page).where(pages.c.response_id == id_, pages.c.number >= skipped)
    return db.scalars(query.order_by(pages.c.number).limit(_PAGES_PER_READ)).all()


def delete(db: sa.Connection, owner: str, id_: str) -> None:
    # The job goes first. Saving a page locks the rows in that order, and the other would deadlock.
    db.execute(jobs.delete().where(jobs.c.response_id == id_, jobs.c.owner == owner))
    if not db.execute(responses.delete().where(_is(owner, id_))).rowcount:
        raise _not_found(id_)


def delete_expired(db: sa.Connection) -> bool:
    """A few at a time, so that other writes hardly wait. Returns whether there were any."""
    expired = sa.select(responses.c.id).where(responses.c.expires_at <= time.time())
    some = responses.c.id.in_(expired.limit(_EXPIRED_PER_WRITE))
    return db.execute(responses.delete().where(some)).rowcount > 0


def _is(owner: str, id_: str) -> sa.ColumnElement[bool]:
    is_kept = responses.c.expires_at.is_(None) | (responses.c.expires_at > time.time())
    return (responses.c.id == id_) & (responses.c.owner == owner) & is_kept


def _not_found(id_: str) -> TokenloomError:
    return Reason.NOT_STORED.error(
        f"there is no response {quoted(id_)}: it was not stored, has expired or been deleted, or "
        "belongs to another API key"
    )

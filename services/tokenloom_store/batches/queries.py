"""What callers do with batches. Each function is part of its caller's transaction."""

import time

import sqlalchemy as sa

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.v1 import batch_pb2 as pb
from tokenloom_store.batches.leases import Phase, batch_of
from tokenloom_store.database.tables import batches
from tokenloom_store.files import queries as files

MAX_UNFINISHED = 1000  # of one owner

_EXPIRED_PER_WRITE = 200


def create(db: sa.Connection, owner: str, id_: str, spec: pb.BatchSpec) -> None:
    if db.scalar(sa.select(batches.c.id).where(batches.c.id == id_)):
        return
    if files.get(db, owner, spec.input_file_id, "input_file_id").purpose != "batch":
        raise invalid("input_file_id", "names a batch's results, and not an uploaded file")
    unfinished = sa.select(sa.func.count()).where(_of(owner), batches.c.expires_at.is_(None))
    if db.execute(unfinished).scalar_one() >= MAX_UNFINISHED:
        message = f"{MAX_UNFINISHED} batches are unfinished, which is the limit for a key"
        raise Reason.CONCURRENCY_LIMIT_EXCEEDED.error(message)
    db.execute(
        batches.insert().values(
            id=id_,
            owner=owner,
            input_file_id=spec.input_file_id,
            deadline=spec.deadline,
            cancelling_at=0,
            phase=Phase.VALIDATING.value,
            steps=0,
            held_until=0,
            awaited_models=[],
            progress=b"",
            spec=spec.SerializeToString(),
        )
    )


def get(db: sa.Connection, owner: str, id_: str) -> pb.Batch:
    query = batches.select().where(batches.c.id == id_, _of(owner))
    if (row := db.execute(query).mappings().first()) is None:
        cause = "it is no longer kept, or belongs to another API key"
        raise Reason.NOT_STORED.error(f"there is no batch {quoted(id_)}: {cause}")
    return batch_of(row)


def page(db: sa.Connection, wanted: pb.ListBatchesRequest) -> pb.ListBatchesResponse:
    query = batches.select().where(_of(wanted.owner)).order_by(batches.c.id.desc())
    if wanted.after:
        query = query.where(batches.c.id < wanted.after)
    found = [batch_of(row) for row in db.execute(query.limit(wanted.limit + 1)).mappings()]
    return pb.ListBatchesResponse(batches=found[: wanted.limit], has_more=len(found) > wanted.limit)


def cancel(db: sa.Connection, owner: str, id_: str) -> pb.Batch:
    """The replica that runs the batch learns of it at its next step."""
    is_open = batches.c.phase.in_([Phase.VALIDATING.value, Phase.ANSWERING.value])
    update = batches.update().where(batches.c.id == id_, _of(owner), is_open)
    db.execute(update.where(batches.c.cancelling_at == 0).values(cancelling_at=int(time.time())))
    return get(db, owner, id_)


def delete_expired(db: sa.Connection) -> bool:
    """Returns whether there were any."""
    expired = sa.select(batches.c.id).where(batches.c.expires_at <= time.time())
    some = batches.c.id.in_(expired.limit(_EXPIRED_PER_WRITE))
    return db.execute(batches.delete().where(some)).rowcount > 0


def _of(owner: str) -> sa.ColumnElement[bool]:
    is_kept = batches.c.expires_at.is_(None) | (batches.c.expires_at > time.time())
    return (batches.c.owner == owner) & is_kept

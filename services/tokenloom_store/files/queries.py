"""Reading and writing files. Each function is part of its caller's transaction."""

import time

import sqlalchemy as sa

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.v1 import batch_pb2 as pb
from tokenloom_service.batches import CHUNK_BYTES
from tokenloom_store.database.tables import batches, files
from tokenloom_store.database.tables import file_chunks as chunks

_ABANDONED_SECONDS = 3600  # the slowest sender that a gateway allows fills a chunk far sooner
_CHUNKS_PER_SWEEP = 16

_IS_IN_USE = files.c.id.in_(
    sa.select(batches.c.input_file_id).where(batches.c.expires_at.is_(None))
)


def seconds_to_keep(asked: int, retention_seconds: float, field: str) -> float:
    if asked > retention_seconds:
        problem = f"may be at most {int(retention_seconds)}, which is this server's --retention"
        raise invalid(field, problem)
    return asked or retention_seconds


def write(db: sa.Connection, part: pb.WriteFileRequest) -> None:
    """A part that is there already is left as it is."""
    size_bytes = _size_so_far(db, part.owner, part.id)
    if part.offset > size_bytes:
        raise _upload_lost()
    if part.offset == size_bytes:
        append(db, part.owner, part.id, part.data, time.time() + _ABANDONED_SECONDS)


def append(db: sa.Connection, owner: str, id_: str, data: bytes, expires_at: float | None) -> None:
    """Makes the file, unlisted, if it is new."""
    start = _size_so_far(db, owner, id_)
    grown = files.update().where(files.c.id == id_)
    db.execute(grown.values(size_bytes=start + len(data), expires_at=expires_at))
    for at in range(0, len(data), CHUNK_BYTES):
        chunk = {"file_id": id_, "start": start + at, "data": data[at : at + CHUNK_BYTES]}
        db.execute(chunks.insert(), chunk)


def finish(db: sa.Connection, owner: str, file: pb.StoredFile, seconds: float) -> pb.StoredFile:
    if _size_so_far(db, owner, file.id) != file.size_bytes:
        raise _upload_lost()
    publish(db, file.id, file.filename, file.purpose, seconds)
    return _described(db.execute(files.select().where(files.c.id == file.id)).mappings().one())


def publish(db: sa.Connection, id_: str, filename: str, purpose: str, seconds: float) -> None:
    now = time.time()
    update = files.update().where(files.c.id == id_, ~files.c.is_listed)
    times = {"created_at": int(now), "expires_at": now + seconds}
    db.execute(update.values(is_listed=True, filename=filename, purpose=purpose, **times))


def get(db: sa.Connection, owner: str, id_: str, field: str = "") -> pb.StoredFile:
    if (row := db.execute(files.select().where(files.c.id == id_, _of(owner))).first()) is None:
        raise _not_found(id_, field)
    return _described(row._mapping)


def page(db: sa.Connection, wanted: pb.ListFilesRequest) -> pb.ListFilesResponse:
    query = files.select().where(_of(wanted.owner))
    if wanted.purpose:
        query = query.where(files.c.purpose == wanted.purpose)
    if after := wanted.after:
        query = query.where(files.c.id > after if wanted.oldest_first else files.c.id < after)
    query = query.order_by(files.c.id if wanted.oldest_first else files.c.id.desc())
    found = [_described(row) for row in db.execute(query.limit(wanted.limit + 1)).mappings()]
    return pb.ListFilesResponse(files=found[: wanted.limit], has_more=len(found) > wanted.limit)


def read(db: sa.Connection, owner: str, id_: str, offset: int) -> bytes:
    get(db, owner, id_)
    return bytes_at(db, id_, offset)


def bytes_at(db: sa.Connection, id_: str, offset: int) -> bytes:
    """Up to the end of a chunk. `offset` is before the file's end."""
    query = sa.select(chunks.c.start, chunks.c.data)
    query = query.where(chunks.c.file_id == id_, chunks.c.start <= offset)
    row = db.execute(query.order_by(chunks.c.start.desc()).limit(1)).first()
    if row is None or not (data := row.data[offset - row.start :]):
        raise _not_found(id_)
    return bytes(data)


def size_of(db: sa.Connection, id_: str) -> int:
    """Of a file that has been deleted too, while a batch uses it."""
    if (size := db.scalar(sa.select(files.c.size_bytes).where(files.c.id == id_))) is None:
        raise _not_found(id_)
    return int(size)


def delete(db: sa.Connection, owner: str, id_: str) -> None:
    """Hides it. A large file's room is freed by the next sweep."""
    is_upload = (files.c.owner == owner) & ~files.c.is_listed & (files.c.expires_at > 0)
    update = files.update().where(files.c.id == id_, _of(owner) | is_upload)
    if not db.execute(update.values(is_listed=False, expires_at=0)).rowcount:
        raise _not_found(id_)
    delete_expired(db, files.c.id == id_)


def delete_expired(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> bool:
    """A few chunks at a time, so that other writes hardly wait. Returns whether there were any."""
    query = sa.select(files.c.id).where(files.c.expires_at <= time.time(), ~_IS_IN_USE, *conditions)
    if (id_ := db.scalar(query.limit(1).with_for_update(skip_locked=True))) is None:
        return False
    own = chunks.c.file_id == id_
    some = chunks.c.start.in_(sa.select(chunks.c.start).where(own).limit(_CHUNKS_PER_SWEEP))
    if db.execute(chunks.delete().where(own, some)).rowcount < _CHUNKS_PER_SWEEP:
        db.execute(files.delete().where(files.c.id == id_))
    return True


def _size_so_far(db: sa.Connection, owner: str, id_: str) -> int:
    """Makes the row if there is none, and locks it."""
    query = sa.select(files.c.size_bytes).where(files.c.id == id_, files.c.owner == owner)
    if (size := db.scalar(query.with_for_update())) is not None:
        return int(size)
    blank = {"is_listed": False, "size_bytes": 0, "filename": "", "purpose": "", "created_at": 0}
    db.execute(files.insert(), {"id": id_, "owner": owner, "expires_at": 0, **blank})
    return 0


def _of(owner: str) -> sa.ColumnElement[bool]:
    is_kept = (files.c.expires_at > time.time()) | _IS_IN_USE
    return (files.c.owner == owner) & files.c.is_listed & is_kept


def _described(row: sa.RowMapping) -> pb.StoredFile:
    same = {name: row[name] for name in ("id", "filename", "purpose", "size_bytes", "created_at")}
    return pb.StoredFile(**same, expires_at=int(row["expires_at"]))


def _upload_lost() -> TokenloomError:
    return Reason.NOT_STORED.error("the store has lost the start of this upload: send it again")


def _not_found(id_: str, field: str = "") -> TokenloomError:
    cause = "it has expired or been deleted, or belongs to another API key"
    return Reason.NOT_STORED.error(f"there is no file {quoted(id_)}: {cause}", field)

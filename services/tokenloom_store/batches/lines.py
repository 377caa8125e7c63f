"""The rows of a batch's lines: reading those that are due, saving results, and filing them."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from tokenloom.v1 import batch_pb2 as pb
from tokenloom_service.batches import new_id
from tokenloom_store.batches import jsonl
from tokenloom_store.batches.leases import Lease
from tokenloom_store.database.tables import batch_lines as lines
from tokenloom_store.database.tables import batches
from tokenloom_store.files import queries as files

LINES_PER_STEP = 500
BYTES_PER_STEP = 2**20  # and one line more

_SAVE = lines.update().where(
    lines.c.batch_id == sa.bindparam("batch"), lines.c.number == sa.bindparam("line")
)


class State(StrEnum):
    PENDING = "pending"
    COMPLETED = "completed"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Result:
    number: int
    state: State
    text: bytes
    usage: pb.BatchUsage


def pending(db: sa.Connection, id_: str, after: int, without: Collection[str]) -> list[jsonl.Line]:
    """The next few, apart from those for the models in `without`."""
    is_due = (lines.c.state == State.PENDING.value) & lines.c.model.not_in(without)
    rows = _first_few(db, (lines.c.batch_id == id_) & (lines.c.number > after) & is_due)
    return [jsonl.Line(row.number, row.custom_id, row.model, row.data, row.places) for row in rows]


def save(
    results: Sequence[Result], crashes: Mapping[int, int], db: sa.Connection, lease: Lease
) -> None:
    id_, progress = lease.batch.id, lease.batch.progress
    progress.crashes.clear()
    progress.crashes.update(crashes)
    rows = [
        {"batch": id_, "line": r.number, "state": r.state.value, "data": r.text} for r in results
    ]
    if rows:
        db.execute(_SAVE, rows)
    for result in results:
        progress.completed += result.state is State.COMPLETED
        progress.failed += result.state is State.FAILED
        for field, tokens in result.usage.ListFields():
            setattr(progress.usage, field.name, getattr(progress.usage, field.name) + tokens)


def note_awaited_models(db: sa.Connection, lease: Lease) -> list[str]:
    """A replica takes the batch only if it can serve one of them."""
    query = sa.select(lines.c.model).distinct().where(lines.c.batch_id == lease.batch.id)
    is_known = lines.c.model.in_(list(lease.batch.spec.known_models))
    models = sorted(db.scalars(query.where(lines.c.state == State.PENDING.value, is_known)))
    db.execute(batches.update().where(batches.c.id == lease.batch.id).values(awaited_models=models))
    return models


def move_to_files(retention_seconds: float, db: sa.Connection, lease: Lease) -> None:
    """Moves the first results to the batch's files. Ends the batch when there are none left."""
    batch, progress = lease.batch, lease.batch.progress
    own = lines.c.batch_id == batch.id
    if not (rows := _first_few(db, own)):
        _end(db, batch, retention_seconds)
        return
    db.execute(lines.delete().where(own, lines.c.number <= rows[-1].number))
    if progress.HasField("error"):
        return
    output: list[bytes] = []
    errors: list[bytes] = []
    for row in rows:
        if row.state == State.PENDING:
            line = jsonl.Line(row.number, row.custom_id)
            errors.append(jsonl.result(batch.id, line, _why_unanswered(batch)))
            progress.failed += 1
        else:
            (output if row.state == State.COMPLETED else errors).append(row.data)
    if output:
        progress.output_file_id = progress.output_file_id or new_id("file-")
        files.append(db, lease.owner, progress.output_file_id, b"".join(output), expires_at=None)
    if errors:
        progress.error_file_id = progress.error_file_id or new_id("file-")
        files.append(db, lease.owner, progress.error_file_id, b"".join(errors), expires_at=None)


def _first_few(db: sa.Connection, condition: sa.ColumnElement[bool]) -> Sequence[Any]:
    """Their sizes are read first, so that no more than a step's bytes are ever fetched."""
    query = sa.select(lines.c.number, sa.func.length(lines.c.data)).where(condition)
    last = total_bytes = 0
    sizes = db.execute(query.order_by(lines.c.number).limit(LINES_PER_STEP)).all()
    for number, size_bytes in sizes:
        if total_bytes < BYTES_PER_STEP:
            last, total_bytes = number, total_bytes + size_bytes
    rows = lines.select().where(condition, lines.c.number <= last).order_by(lines.c.number)
    return db.execute(rows).all()


def _why_unanswered(batch: pb.Batch) -> pb.BatchError:
    if batch.cancelling_at:
        return pb.BatchError(code="batch_cancelled", message="the batch was cancelled")
    message = f"the completion window of {batch.spec.completion_window} ended"
    if obstacle := batch.progress.obstacle:
        message += f", while the batch waited: {obstacle}"
    return pb.BatchError(code="batch_expired", message=message)


def _end(db: sa.Connection, batch: pb.Batch, retention_seconds: float) -> None:
    now, progress = time.time(), batch.progress
    progress.ended_at = int(now)
    seconds = min(batch.spec.keep_seconds or retention_seconds, retention_seconds)
    for kind, id_ in (("output", progress.output_file_id), ("error", progress.error_file_id)):
        if id_:
            files.publish(db, id_, f"{batch.id}_{kind}.jsonl", "batch_output", seconds)
    ended = batches.update().where(batches.c.id == batch.id)
    db.execute(ended.values(expires_at=now + retention_seconds))

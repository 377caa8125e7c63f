"""Splits a batch's input into rows of lines, a part at a time."""

import io
import time
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from tokenloom import TokenloomError
from tokenloom.v1 import batch_pb2 as pb
from tokenloom_service.batches import MAX_LINES
from tokenloom_store.batches import jsonl, lines
from tokenloom_store.batches.leases import Lease
from tokenloom_store.batches.lines import BYTES_PER_STEP, LINES_PER_STEP, State
from tokenloom_store.database.tables import batch_lines
from tokenloom_store.files import queries as files


@dataclass
class Part:
    """Some lines, and how far the input has been read with them."""

    read_bytes: int
    read_lines: int
    lines: list[jsonl.Line] = field(default_factory=list)
    is_last: bool = False
    error: pb.BatchError | None = None  # of the whole input


class _Input(io.RawIOBase):
    def __init__(self, db: sa.Connection, id_: str, offset: int) -> None:
        self.size_bytes = files.size_of(db, id_)
        self._db, self._id, self._offset = db, id_, offset
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if not (count := self._chunk.readinto(buffer)) and self._offset < self.size_bytes:
            self._chunk = io.BytesIO(files.bytes_at(self._db, self._id, self._offset))
            count = self._chunk.readinto(buffer)
        self._offset += count
        return count


def read_part(db: sa.Connection, batch: pb.Batch) -> Part:
    """Apart from `save_part`, so that parsing holds no lock."""
    spec, start = batch.spec, batch.progress.read_bytes
    part = Part(start, batch.progress.read_lines)
    try:
        file = io.BufferedReader(raw := _Input(db, spec.input_file_id, start))
        first_bytes = _Input(db, spec.input_file_id, 0).read(4) if start else file.peek()
        if error := jsonl.format_error(first_bytes):
            return Part(0, 0, error=error)
        for text in jsonl.split(file, first_bytes):
            part.read_bytes, part.read_lines = file.tell(), part.read_lines + 1
            if text:
                line = jsonl.parse(part.read_lines, text, spec.endpoint, spec.default_model)
                part.lines.append(line)
            if len(part.lines) == LINES_PER_STEP or part.read_bytes - start >= BYTES_PER_STEP:
                break
        part.is_last = file.tell() == raw.size_bytes
    except TokenloomError as error:  # the file expired just as the batch was made
        part.error = pb.BatchError(code=error.reason, message=error.message)
    return part


def save_part(part: Part, db: sa.Connection, lease: Lease) -> None:
    progress = lease.batch.progress
    progress.read_bytes, progress.read_lines = part.read_bytes, part.read_lines
    progress.total += len(part.lines)
    error = part.error
    if progress.total > MAX_LINES:
        error = jsonl.TOO_MANY_LINES
    elif part.is_last and not progress.total:
        error = jsonl.NO_LINES
    if error:
        progress.CopyFrom(pb.BatchProgress(error=error, finalizing_at=int(time.time())))
        return
    if part.lines:
        rows = _rows(db, lease.batch.id, part.lines)
        db.execute(batch_lines.insert(), rows)
        progress.failed += sum(row["state"] == State.FAILED for row in rows)
    if part.is_last:
        progress.in_progress_at = int(time.time())
        lines.note_awaited_models(db, lease)


def _rows(db: sa.Connection, batch_id: str, new: list[jsonl.Line]) -> list[dict[str, Any]]:
    c, ids = batch_lines.c, {line.custom_id for line in new} - {jsonl.NO_ID}
    # One row for each id, however often it has been repeated.
    query = sa.select(c.custom_id, sa.func.min(c.number)).group_by(c.custom_id)
    earlier = db.execute(query.where(c.batch_id == batch_id, c.custom_id.in_(ids)))
    first_lines = {row[0]: row[1] for row in earlier}
    rows = []
    for line in new:
        error, first = line.error, first_lines.setdefault(line.custom_id, line.number)
        if first != line.number and not error:
            message = f"custom_id repeats that of line {first}"
            error = pb.BatchError(code="duplicate_custom_id", message=message, param="custom_id")
        rows.append(
            {
                "batch_id": batch_id,
                "number": line.number,
                "state": (State.FAILED if error else State.PENDING).value,
                "model": line.model,
                "places": line.places,
                "custom_id": line.custom_id,
                "data": jsonl.result(batch_id, line, error) if error else line.body,
            }
        )
    return rows

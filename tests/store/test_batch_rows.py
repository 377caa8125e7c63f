"""The fence between replicas, and what the sweeps remove. The clock is the test's."""

import time

import pytest
import sqlalchemy as sa

from tokenloom import TokenloomError
from tokenloom.v1 import batch_pb2 as pb
from tokenloom_store.batches import leases, lines, validation
from tokenloom_store.batches import queries as batches
from tokenloom_store.database import engines, tables, versions
from tokenloom_store.database.location import SqliteFile, locate
from tokenloom_store.files import queries as files

TABLES = (tables.files, tables.file_chunks, tables.batches, tables.batch_lines)


@pytest.fixture
def db(database):
    """With the file "in", which is kept for 10 s, and the batch "b" of its one bad line."""
    if isinstance(location := locate(database), SqliteFile):
        location.create()
    with (engine := engines.create_engine(location)).begin() as db:
        versions.upgrade(db, "it")
        for _ in range(2):  # any call may be repeated
            files.write(db, pb.WriteFileRequest(id="in", data=b"bad"))
            files.finish(db, "", pb.StoredFile(id="in", purpose="batch", size_bytes=3), 10)
            batches.create(db, "", "b", pb.BatchSpec(input_file_id="in", deadline=2**40))
        yield db
    engine.dispose()


@pytest.fixture
def wait(monkeypatch):
    def wait(seconds):
        later = time.time() + seconds
        monkeypatch.setattr(time, "time", lambda: later)

    return wait


def validate(db, lease):
    part = validation.read_part(db, lease.batch)
    return leases.step(db, lease, lambda *args: validation.save_part(part, *args))


def rows_after_a_sweep(db):
    while batches.delete_expired(db) or files.delete_expired(db):
        pass
    return [db.scalar(sa.select(sa.func.count()).select_from(table)) for table in TABLES]


def test_a_step_is_saved_once_and_only_by_the_batchs_holder(db, wait):
    first = leases.take(db, "b")
    assert leases.take(db, "b") is None
    wait(leases.LEASE_SECONDS + 1)
    second = leases.take(db, "b")

    with pytest.raises(leases.LeaseLost):
        validate(db, first)
    validate(db, second)
    with pytest.raises(leases.LeaseLost):  # as after a commit whose outcome was lost
        validate(db, second)

    assert batches.get(db, "", "b").progress.total == 1


def test_everything_expires_but_not_while_its_batch_runs(db, wait):
    files.write(db, pb.WriteFileRequest(id="abandoned", data=b"x" * 5_000_000))
    wait(3601)
    assert rows_after_a_sweep(db) == [1, 1, 1, 0] and files.read(db, "", "in", 0) == b"bad"

    lease = validate(db, leases.take(db, "b"))
    lease.batch.progress.finalizing_at = 1
    while lease.phase is leases.Phase.FINALIZING:
        lease = leases.step(db, lease, lambda *args: lines.file_some(60, *args))
    assert rows_after_a_sweep(db) == [1, 1, 1, 0]
    assert b"line 1: " in files.read(db, "", lease.batch.progress.error_file_id, 0)

    wait(61)
    with pytest.raises(TokenloomError, match="there is no batch"):
        batches.get(db, "", "b")
    assert rows_after_a_sweep(db) == [0, 0, 0, 0]

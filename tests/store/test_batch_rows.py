"""A batch's steps, the fence between replicas, and the sweeps. The clock is the test's."""

import asyncio
import time
from functools import partial
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from harness.loads.batches import COMPLETIONS, line
from tokenloom import TokenloomError
from tokenloom.v1 import batch_pb2 as pb
from tokenloom_store.batches import job, jsonl, leases, lines, validation
from tokenloom_store.batches import queries as batches
from tokenloom_store.batches.backlog import Backlog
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


def validated(db, id_, content):
    files.write(db, pb.WriteFileRequest(id=id_, data=content))
    files.finish(db, "", pb.StoredFile(id=id_, purpose="batch", size_bytes=len(content)), 10)
    batches.create(db, "", id_, pb.BatchSpec(input_file_id=id_, endpoint=COMPLETIONS))
    lease = leases.take(db, id_)
    while lease.phase is leases.Phase.VALIDATING:
        lease = validate(db, lease)
    return lease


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
        lease = leases.step(db, lease, lambda *args: lines.move_to_files(60, *args))
    with pytest.raises(TokenloomError, match="there is no file"):
        files.get(db, "", "in")
    assert rows_after_a_sweep(db) == [1, 1, 1, 0]
    assert b"line 1: " in files.read(db, "", lease.batch.progress.error_file_id, 0)

    wait(61)
    with pytest.raises(TokenloomError, match="there is no batch"):
        batches.get(db, "", "b")
    assert rows_after_a_sweep(db) == [0, 0, 0, 0]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_gives_the_lines_of_a_clean_file(db, monkeypatch, encoding):
    monkeypatch.setattr(validation, "LINES_PER_STEP", 2)
    # In either order, the bytes of a newline stand across two of these characters.
    text = "\u0a15\u4e00\u0a15 \U0001f600"
    clean = b"\n".join(line(n, prompt=text * 1000 * n) for n in range(5)).rstrip()

    validated(db, "clean", clean)
    validated(db, "wide", f"\ufeff{clean.decode()}".replace("\n", "\r\n").encode(encoding))

    expected = lines.pending(db, "clean", 0, [])
    assert len(expected) == 5 and lines.pending(db, "wide", 0, []) == expected


@pytest.mark.parametrize(("before", "code"), [(49_999, ""), (50_000, "too_many_lines")])
def test_a_line_past_the_limit_fails_the_batch(db, before, code):
    lease = leases.take(db, "b")
    lease.batch.progress.total = before

    assert validate(db, lease).batch.progress.error.code == code


def test_a_job_keeps_its_lease_while_another_input_is_parsed(db, monkeypatch):
    monkeypatch.setattr(job, "LEASE_SECONDS", 0.004)

    async def call(work, *args):
        return work(db, *args)

    async def run():
        database, parsing = SimpleNamespace(read=call, write=call), asyncio.Lock()
        own = job.Job(database, None, parsing, leases.take(db, "b"))
        async with parsing, asyncio.timeout(30):
            running = asyncio.create_task(own.run())
            while db.scalar(sa.select(tables.batches.c.steps)) < 4:
                await asyncio.sleep(0.001)
            assert batches.get(db, "", "b").progress.total == 0
            running.cancel()

    asyncio.run(run())


def test_a_line_that_kills_its_workers_is_given_up_alone(db):
    lease, tries = validated(db, "c", line("a") + line("killer") + line("b")), []
    lost = pb.BatchError(code="worker_lost")

    # With its model away, a batch is put down, so each round has a new backlog.
    while (due := lines.pending(db, "c", 0, [])) and len(tries) < 9:
        (backlog := Backlog("", lease.batch)).add(due)
        asked = []
        while next_line := backlog.next_line():
            backlog.take(next_line)
            backlog.in_flight += 1
            asked.append(next_line)
        tries.append([each.number for each in asked])
        for each in asked:
            answer = pb.BatchAnswer(error=lost, retryable=True)
            backlog.record(each, answer if 2 in tries[-1] else pb.BatchAnswer())
        lease = leases.step(db, lease, partial(lines.save, backlog.results, backlog.crashes))

    assert tries == [[1, 2, 3], [1, 2, 3], [1], [2], [3]]
    progress = lease.batch.progress
    assert (progress.completed, progress.failed, progress.crashes) == (2, 1, {})


@pytest.mark.parametrize(("code", "tries"), [("upstream_failed", 12), ("no_workers", 50)])
def test_only_a_failure_that_may_be_the_lines_own_becomes_final(monkeypatch, code, tries):
    monkeypatch.setattr("tokenloom_store.batches.backlog._LAST_RETRY_SECONDS", 0)
    (backlog := Backlog("", pb.Batch())).add([jsonl.Line(1)])

    asked = 0
    while asked < 50 and (due := backlog.next_line()):
        backlog.take(due)
        backlog.record(due, pb.BatchAnswer(error=pb.BatchError(code=code), retryable=True))
        asked += 1

    assert asked == tries and len(backlog.results) == (tries < 50)

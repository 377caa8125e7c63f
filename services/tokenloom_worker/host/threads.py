"""Runs text work off the event loop, so that no caller's jobs hold another caller up for long."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tokenloom.internal.rpc.callers import current_caller
from tokenloom.internal.rpc.request_ids import Origin
from tokenloom_worker.fairness import FairQueue, Owner, Work

Result = TypeVar("Result")

_THREADS = 2  # a caller gets only one thread at a time
_SHORT_BYTES = 2**16  # this much text takes a few hundredths of a second to tokenize
_JOB_BYTES = 1024  # what any job costs, however small


@dataclass(frozen=True)
class Ticket:
    """What decides a job's place in a queue."""

    owner: Owner
    size_bytes: int
    priority: int = 0
    resumed: bool = False  # a resume has a reader in mid-answer, so its job goes first


def current_owner() -> Owner:
    """The owner of the unary call that this task is serving."""
    origin = Origin.current()
    return Owner.of(current_caller.get(), origin.request_id if origin else "")


@dataclass(eq=False)
class _Job:
    ticket: Ticket
    function: Callable[[], Any]
    result: asyncio.Future[Any]


class FairPool:
    def __init__(self, name: str, threads: int = _THREADS) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._most_callers = threads
        self._queue = FairQueue()
        self._waiting: list[Work[_Job]] = []
        self._busy_callers: set[str] = set()

    def run(self, ticket: Ticket, function: Callable[[], Result]) -> asyncio.Future[Result]:
        """Cancelling the future drops the job, unless the job has begun."""
        job = _Job(ticket, function, asyncio.get_running_loop().create_future())
        self._waiting.append(_as_work(job))
        if ticket.owner.caller not in self._busy_callers:
            self._dispatch()
        return job.result

    def close(self) -> None:
        self._waiting.clear()
        self._threads.shutdown(wait=False)

    def _dispatch(self) -> None:
        if len(self._busy_callers) == self._most_callers:
            return
        self._waiting = [work for work in self._waiting if not work.item.result.done()]
        in_order = self._queue.order(self._waiting)
        if not (jobs := [j for j in in_order if j.ticket.owner.caller not in self._busy_callers]):
            return
        job = next((job for job in jobs if job.ticket.resumed), jobs[0])
        self._waiting = [work for work in self._waiting if work.item is not job]
        self._queue.charge([_as_work(job)])
        self._busy_callers.add(job.ticket.owner.caller)
        running = asyncio.get_running_loop().run_in_executor(self._threads, job.function)
        running.add_done_callback(partial(self._finish, job))

    def _finish(self, job: _Job, ran: asyncio.Future[Any]) -> None:
        self._busy_callers.remove(job.ticket.owner.caller)
        error = ran.exception()
        if not job.result.cancelled():
            job.result.set_exception(error) if error else job.result.set_result(ran.result())
        self._dispatch()


class TextPool:
    """Short jobs have threads of their own, since a job that has begun cannot be overtaken."""

    def __init__(self, name: str) -> None:
        self._short, self._long = FairPool(name), FairPool(f"long-{name}")

    def run(self, ticket: Ticket, function: Callable[[], Result]) -> asyncio.Future[Result]:
        pool = self._short if ticket.size_bytes <= _SHORT_BYTES else self._long
        return pool.run(ticket, function)

    def close(self) -> None:
        self._short.close()
        self._long.close()


def _as_work(job: _Job) -> Work[_Job]:
    return Work(job.ticket.owner, job.ticket.priority, _JOB_BYTES + job.ticket.size_bytes, job)

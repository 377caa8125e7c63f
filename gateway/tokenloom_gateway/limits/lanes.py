"""Shares memory and the GIL among large requests, so that none holds up a smaller request.

Bodies go in lanes by size. Each lane holds a fixed number of bodies, and has one thread to parse
them. Within a lane, callers take turns.
"""

import asyncio
import sys
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from tokenloom.internal.reasons import Reason
from tokenloom.internal.requests import shares_the_gil
from tokenloom.internal.rpc.callers import current_caller
from tokenloom.internal.rpc.transport import MAX_REQUEST_BYTES

# Reading or writing more on the event loop would show as a gap in other streams.
INLINE_BYTES = 64 * 1024
# The event loop waits this long for the GIL each time that it wakes beside a busy thread.
_BUSY_SWITCH_SECONDS = 0.0005

Answer = TypeVar("Answer")
Release = Callable[[], None]  # gives a slot back


class Slots:
    """A semaphore that serves its waiting callers in rotation.

    Once all `count` slots are taken, a caller that holds no slot may take one of `spare` more.
    """

    def __init__(
        self,
        count: int,
        max_waiting: int = sys.maxsize,
        spare: int = 0,
        what: str = "bodies of this size",
    ) -> None:
        self._what = what  # waits for a slot, as a refusal names it
        self._free = count  # negative while spare slots are taken
        self._spare = spare
        self._max_waiting = max_waiting  # for each caller
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @property
    def wanted(self) -> bool:
        return bool(self._waiting)

    async def acquire(self, max_waiting: int = sys.maxsize) -> Release:
        """`max_waiting` may lower the limit on the caller's queue, for this request."""
        caller = current_caller.get()
        release = partial(self._release, caller)
        if self._has_room_for(caller):
            self._take(caller)
            return release
        queue = self._waiting.setdefault(caller, deque())
        if len(queue) >= min(max_waiting, self._max_waiting):
            message = f"the gateway is overloaded: {len(queue)} {self._what} are waiting"
            raise Reason.OVERLOADED.error(message)
        queue.append(granted := asyncio.get_running_loop().create_future())
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                release()
            raise
        return release

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        release = await self.acquire()
        try:
            yield
        finally:
            release()

    def _has_room_for(self, caller: str) -> bool:
        return self._free > (0 if self._held[caller] else -self._spare)

    def _take(self, caller: str) -> None:
        self._free -= 1
        self._held[caller] += 1

    def _release(self, holder: str) -> None:
        self._free += 1
        self._held[holder] -= 1
        while (caller := next(filter(self._has_room_for, self._waiting), None)) is not None:
            queue = self._waiting.pop(caller)
            granted = queue.popleft()
            if queue:
                self._waiting[caller] = queue  # at the back
            if not granted.cancelled():
                self._take(caller)
                granted.set_result(None)


class Lane:
    def __init__(self, max_bytes: int, bodies: int, max_waiting: int) -> None:
        self.max_bytes = max_bytes
        # An upload can take minutes. Without spare slots, one key's uploads would stop all others.
        self.bodies = Slots(bodies, max_waiting, spare=bodies)
        self.turn = Slots(1)
        self.thread = ThreadPoolExecutor(1, "bodies")


class Lanes:
    def __init__(self) -> None:
        self._lanes = (
            Lane(512 * 1024, bodies=64, max_waiting=1024),
            Lane(2 * 2**20, bodies=16, max_waiting=256),
            Lane(MAX_REQUEST_BYTES, bodies=8, max_waiting=128),
            Lane(sys.maxsize, bodies=2, max_waiting=64),  # only images make a body so large
        )
        self.files = Slots(16, max_waiting=128, spare=16)  # uploads, which pass through in chunks
        # A small request can load a history of 32 MiB, whose size is known only once it has come.
        self.histories = Slots(16, max_waiting=1024, spare=16, what="reads of stored conversations")
        self._busy_threads = 0
        self._usual_switch_seconds = sys.getswitchinterval()
        self._loop_turn = Slots(1)

    def of(self, size_bytes: int) -> Lane | None:
        """None for a body that is small enough to need no lane."""
        if size_bytes <= INLINE_BYTES:
            return None
        return next(lane for lane in self._lanes if size_bytes <= lane.max_bytes)

    async def run(self, size_bytes: int, work: Callable[[], Answer]) -> Answer:
        """`work` must make no long C call, since that would hold the GIL."""
        if not (lane := self.of(size_bytes)):
            return work()

        def finish(job: asyncio.Future[Answer]) -> None:
            job.exception()  # its request may have gone
            self._count_busy(-1)
            end_turn()

        end_turn = await lane.turn.acquire()
        self._count_busy(1)
        context = copy_context()
        context.run(shares_the_gil.set, True)
        job = asyncio.wrap_future(lane.thread.submit(context.run, work))
        job.add_done_callback(finish)
        try:
            return await asyncio.shield(job)
        finally:
            del job  # or an error's traceback would keep the body alive, in a cycle

    async def take_turn(self) -> None:
        """Call it between the steps of long work. The loop runs one such step in each turn."""
        end_turn = await self._loop_turn.acquire()
        try:
            await asyncio.sleep(0)
        finally:
            end_turn()

    def _count_busy(self, change: int) -> None:
        self._busy_threads += change
        busy = self._busy_threads > 0
        sys.setswitchinterval(_BUSY_SWITCH_SECONDS if busy else self._usual_switch_seconds)


LANES = Lanes()  # one for the process, like the GIL

"""When a worker leaves, and how long its generations may take."""

import asyncio
from collections.abc import Callable

from tokenloom.v1.worker_pb2 import DrainRequest, DrainResponse, Unfinished
from tokenloom_service.process import Shutdown
from tokenloom_worker.host.host import Host
from tokenloom_worker.host.lease import Leases
from tokenloom_worker.host.runtime import TICK_SECONDS
from tokenloom_worker.settings import LEAVE_SIGNAL

_NAMED_GENERATIONS = 8


class Departure:
    """A planned drain has no time limit, until a SIGTERM starts the grace period."""

    leases: Leases | None = None

    def __init__(self, host: Host, shutdown: Shutdown, supervised: bool) -> None:
        self._host = host
        self._shutdown = shutdown
        self._supervised = supervised
        self._replaced = supervised  # unless `serve` itself has told it to leave
        self._planned = asyncio.Event()
        if supervised:
            asyncio.get_running_loop().add_signal_handler(LEAVE_SIGNAL, self._dismiss)

    async def drain(self, request: DrainRequest) -> DrainResponse:
        if request.retire and self.leases and not self._supervised:
            await asyncio.to_thread(self.leases.retire)
        (self._planned if request.until_finished else self._shutdown.requested).set()
        unfinished = [
            Unfinished(request_id=each.start.request_id, tokens=each.timeline.answer_tokens)
            for each in self._host.live[:_NAMED_GENERATIONS]
        ]
        return DrainResponse(
            generations=self._host.generations, unfinished=unfinished, replaced=self._replaced
        )

    async def begun(self) -> None:
        waits = [asyncio.create_task(e.wait()) for e in (self._planned, self._shutdown.requested)]
        _, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in pending:
            wait.cancel()

    async def wait_until(self, finished: Callable[[], bool], grace_seconds: float) -> None:
        while not (finished() or self._shutdown.requested.is_set()):
            await asyncio.sleep(TICK_SECONDS)
        await self._shutdown.wait_until(finished, grace_seconds)

    def _dismiss(self) -> None:
        self._replaced = False
        self._planned.set()

"""One worker of a model, through any number of restarts."""

import logging
import signal
import time
from dataclasses import replace

from tokenloom.internal.rpc import addresses
from tokenloom.v1.registry_pb2 import WORKER_STATE_DRAINING, Worker
from tokenloom_cli.fleet.listings import Listings
from tokenloom_cli.processes.supervisor import Child, Supervisor
from tokenloom_service.process import ServiceError
from tokenloom_worker.settings import JOIN_SIGNAL, LEAVE_SIGNAL, WorkerSettings

log = logging.getLogger(__name__)

_KILL_AFTER_SECONDS = 5  # for a process that is still loading, and so has nothing to finish


class Replica:
    """It loads unlisted, serves from `join`, and after `leave` finishes its streams and exits."""

    def __init__(
        self, supervisor: Supervisor, listings: Listings, settings: WorkerSettings
    ) -> None:
        self.settings = settings
        self.failure = ""  # why it never got ready
        self.leaving = False
        self._supervisor = supervisor
        self._listings = listings
        self._child = self._start()
        self._joined = False
        self._told: object = None  # the process that has been told to join
        self._exiting: dict[Child, float] = {}  # with the time at which to kill each

    @property
    def address(self) -> str:
        return addresses.join(self.settings.host, self._child.ports.get("port", 0))

    @property
    def running(self) -> bool:
        return self._child.serving

    @property
    def progress(self) -> str:
        return self._child.progress

    @property
    def listing(self) -> Worker | None:
        return self._listings.of(self.address) if self.running else None

    @property
    def gone(self) -> bool:
        return self.leaving and not self._exiting

    def share_with(self, neighbours: int) -> None:
        """It applies from the next start, since a running worker cannot resize itself."""
        self.settings = self._child.settings = replace(self.settings, neighbours=neighbours)

    async def join(self) -> None:
        self._joined = True
        self.tend()

    def leave(self) -> None:
        if self.leaving:
            return
        self.leaving = True
        has_served = self.running and self._told is self._child.process
        self._child.process.send_signal(LEAVE_SIGNAL if has_served else signal.SIGTERM)
        patience = float("inf") if has_served else _KILL_AFTER_SECONDS
        self._exiting[self._child] = time.monotonic() + patience

    def tend(self) -> None:
        for child, kill_at in list(self._exiting.items()):
            if child.process.poll() is not None:
                del self._exiting[child]
                self._supervisor.forget(child)
            elif time.monotonic() > kill_at:
                child.process.kill()
        if self.leaving or self.failure:
            return
        try:
            self._child.tend()
        except ServiceError as error:
            self.failure = str(error)
        if self._joined and self.running and self._told is not self._child.process:
            self._told = self._child.process
            self._child.process.send_signal(JOIN_SIGNAL)
        if (listing := self.listing) and listing.state == WORKER_STATE_DRAINING:
            self._start_successor()

    def _start_successor(self) -> None:
        """A drain has no time limit, so the model must not wait for its end."""
        log.info("%s at %s is draining: starting another", self._child.name, self.address)
        drained, self._child = self._child, self._start()
        self._exiting[drained] = float("inf")
        # With ports, a failed start is tried again. The drained worker may still hold the memory.
        self._child.ports = drained.ports

    def _start(self) -> Child:
        arguments = ["worker", "--", self.settings.model]
        child = self._supervisor.start(arguments, self.settings, keep_ports=False)
        self._supervisor.leave_untended(child)
        return child

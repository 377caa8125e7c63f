"""Rank 0's side of the other ranks: it starts them, sends them work and learns how they end."""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_service.process import describe_exit

log = logging.getLogger(__name__)

CAUSE_SECONDS = 1.0  # the wait to learn how a rank ended, once a collective has failed
_EXIT_SECONDS = 15


class Followers:
    """A follower sends None once it has its part of the model, and a Finding if it fails."""

    def __init__(self, count: int) -> None:
        self._rendezvous = tempfile.TemporaryFile()  # noqa: SIM115
        self.rendezvous_fd = self._rendezvous.fileno()
        self._pipes: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._changed = threading.Condition()
        self._ready = 0
        self._fault: Fault | None = None
        self._stopped = False
        for index in range(1, count):
            self._start(index, count)

    @property
    def loss(self) -> str | None:
        return str(self._fault) if self._fault else None

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        for pipe in self._pipes:
            with suppress(OSError):  # the rank has ended, and `_watch` reports why
                pipe.send_bytes(data)

    def wait_until_ready(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._fault or self._ready == len(self._pipes))
        if self._fault:
            raise self._fault

    def raise_if_lost(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._fault, 2 * CAUSE_SECONDS)
        if self._fault:
            raise self._fault

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        for process in self._processes:
            process.kill()
            process.wait()

    def _start(self, index: int, count: int) -> None:
        ours, theirs = Pipe()
        descriptors = (theirs.fileno(), self.rendezvous_fd)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, *map(str, (index, count, *descriptors))],
                stdin=subprocess.PIPE,  # never written: it closes when this process ends
                pass_fds=descriptors,
                # Ctrl-C is for rank 0 only. Also, if rank 0 shared a group with a frozen rank, the
                # kernel could send SIGHUP to the whole group.
                process_group=0,
            )
        self._pipes.append(ours)
        self._processes.append(process)
        name = f"rank {index} (process {process.pid})"
        threading.Thread(target=self._watch, args=(name, process, ours), daemon=True).start()

    def _watch(self, name: str, process: "subprocess.Popen[bytes]", pipe: Connection) -> None:
        try:
            while (last := pipe.recv()) is None:
                with self._changed:
                    self._ready += 1
                    self._changed.notify_all()
        except (EOFError, OSError):
            last = Finding("ranks", describe_exit(process.wait()), "", SETUP)
        with self._changed:
            if self._fault or self._stopped:
                return
            self._fault = Fault(**vars(last) | {"message": f"{name} has ended: {last.message}"})
            self._changed.notify_all()
            # The worker exits by itself, unless it is still starting and is stuck waiting for that
            # rank.
            if not self._changed.wait_for(lambda: self._stopped, _EXIT_SECONDS):
                log.error("%s", self._fault)
                os._exit(1)

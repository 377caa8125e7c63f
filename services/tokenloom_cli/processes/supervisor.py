"""Starts services as child processes, restarts them, and stops them."""

import dataclasses
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenloom_cli.options import as_environment, empty_flags
from tokenloom_cli.processes.service import SUPERVISOR_FD_VARIABLE
from tokenloom_service.process import ServiceError, describe_exit

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
_STABLE_SECONDS = 10  # a child that lived this long is restarted at once
_LONGEST_BACK_OFF_SECONDS = 15
_KILL_AFTER_SECONDS = 5


class Child:
    """`variables` and `descriptors` are handed to each process that it starts."""

    def __init__(
        self,
        arguments: Sequence[str],
        settings: Any,
        *,
        keep_ports: bool = True,
        name: str = "",
        variables: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        self.name = name or " ".join(argument for argument in arguments if argument != "--")
        self.settings = settings
        self.ports: dict[str, int] = {}  # empty until it has been ready
        self.serving = False  # the present process has been ready
        self.workers: set[str] = set()  # the addresses that a gateway routes new calls to
        self.progress = ""  # of a worker's long task, such as a download
        self._arguments = arguments
        self._variables = dict(variables or {})
        self._descriptors = descriptors
        self._keep_ports = keep_ports
        self._back_off = 0.0
        self._restart_at: float | None = None
        self._spawn()

    def tend(self) -> None:
        """Restarts a process that has ended. Raises the cause if the child was never ready."""
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._spawn()
        elif (status := self.process.poll()) is not None:
            self._listener.join()
            self.serving, self.workers = False, set()
            cause = self._error or describe_exit(status)
            if not self.ports:
                raise ServiceError(f"{self.name} could not start: {cause}")
            if now - self._started_at > _STABLE_SECONDS:
                self._back_off = 0
            log.warning("restarting %s: %s", self.name, cause)
            self._restart_at = now + self._back_off
            self._back_off = min(max(1, 2 * self._back_off), _LONGEST_BACK_OFF_SECONDS)

    def _spawn(self) -> None:
        if self._keep_ports:
            self.settings = dataclasses.replace(self.settings, **self.ports)
        ours, theirs = socket.socketpair()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TOKENLOOM_")}
        own = as_environment(self.settings) | {SUPERVISOR_FD_VARIABLE: str(theirs.fileno())}
        command, *rest = self._arguments
        arguments = [command, *empty_flags(self.settings), *rest]
        with theirs:
            self.process = subprocess.Popen(
                # -P: a file in the current folder must not stand in for a module.
                [sys.executable, "-P", "-m", "tokenloom_cli", *arguments],
                env=inherited | own | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno(), *self._descriptors],
                start_new_session=True,  # Ctrl-C reaches only the supervisor, which sets the order
            )
        self._started_at, self._restart_at, self._error = time.monotonic(), None, ""
        self._listener = threading.Thread(target=self._listen, args=(ours,), daemon=True)
        self._listener.start()

    def _listen(self, channel: socket.socket) -> None:
        with channel, channel.makefile() as lines:
            for message in map(json.loads, lines):
                self.ports = message.get("ports", self.ports)
                self.serving |= "ports" in message
                self.workers = set(message.get("workers", self.workers))
                self.progress = message.get("progress", "")
                self._error = message.get("error", self._error)


class Supervisor:
    """Children also watch their socket, so none outlives even a killed supervisor."""

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._untended: set[Child] = set()

    def start(self, arguments: Sequence[str], settings: Any, **options: Any) -> Child:
        self._children.append(Child(arguments, settings, **options))
        return self._children[-1]

    def tend(self) -> None:
        for child in self._children:
            if child not in self._untended:
                child.tend()

    def leave_untended(self, child: Child) -> None:
        """It is still stopped with the rest, but no longer restarted."""
        self._untended.add(child)

    def forget(self, child: Child) -> None:
        """For a child that has exited."""
        self._children.remove(child)
        self._untended.discard(child)

    def tend_until(self, done: Callable[[], object]) -> None:
        while not done():
            self.tend()
            time.sleep(POLL_SECONDS)

    def stop(self) -> None:
        # Last started, first stopped: nobody then has a lost peer to complain of.
        deadline = time.monotonic() + _KILL_AFTER_SECONDS
        for child in reversed(self._children):
            child.process.send_signal(signal.SIGINT)
            try:
                child.process.wait(max(0.5, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()

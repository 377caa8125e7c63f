"""Accepts connections, and drops idle ones before they can use up files or memory."""

import asyncio
import socket
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from tokenloom_service.open_files import ShortageWarning, file_limit, is_out_of_files

_IDLE_BYTES = 64 * 2**20
_HEAVY_BYTES = 8192
_CONNECTION_BYTES = 4096  # about what a silent connection takes
# A new connection has this long to send its request, however short of files the process is.
_GRACE_SECONDS = 0.5
_ACCEPTS_PER_TURN = 16
_RETRY_SECONDS = 0.05

Drop = Callable[[], object]  # closes a connection at once


class IdleConnections:
    """Connections with no request in progress, longest idle first. They may have shown no key."""

    def __init__(self) -> None:
        self._idle: OrderedDict[Drop, tuple[float, int]] = OrderedDict()
        self._heavy: OrderedDict[Drop, None] = OrderedDict()  # these go first, if memory is short
        self._bytes = 0

    def add(self, drop: Drop, held_bytes: int = 0) -> None:
        """A connection that is already here keeps its place."""
        since, old_size = self._idle.get(drop) or (time.monotonic(), 0)
        self._idle[drop] = since, (size := _CONNECTION_BYTES + held_bytes)
        self._bytes += size - old_size
        if held_bytes > _HEAVY_BYTES:
            self._heavy[drop] = None
        while self._bytes > _IDLE_BYTES:
            self._drop(next(iter(self._heavy or self._idle)))

    def discard(self, drop: Drop) -> None:
        self._bytes -= self._idle.pop(drop, (0, 0))[1]
        self._heavy.pop(drop, None)

    def drop_oldest(self, idle_seconds: float) -> bool:
        """False if no connection has been idle for that long."""
        drop = next(iter(self._idle), None)
        if not drop or time.monotonic() - self._idle[drop][0] < idle_seconds:
            return False
        self._drop(drop)
        return True

    def _drop(self, drop: Drop) -> None:
        self.discard(drop)
        drop()


class Listener:
    """Runs `serve` for each connection. libuv's own would hang up silently when files run out."""

    def __init__(
        self,
        listening: socket.socket,
        idle: IdleConnections,
        serve: Callable[[socket.socket], Coroutine[Any, Any, None]],
    ) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._listening = listening
        self._idle = idle
        self._serve = serve
        self._loop = asyncio.get_running_loop()
        # The last quarter is kept for links to workers, and for the other port.
        self._crowded_files = file_limit() * 3 // 4
        self._crowded = ShortageWarning("idle connections are dropped")
        listening.setblocking(False)
        self._resuming: asyncio.Handle = self._loop.call_soon(self._resume)

    def close(self) -> None:
        self._resuming.cancel()
        self._loop.remove_reader(self._listening.fileno())
        self._listening.close()

    def _resume(self) -> None:
        self._loop.add_reader(self._listening.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                connection, _address = self._listening.accept()
            except OSError as error:
                if is_out_of_files(error):
                    self._make_room(_ACCEPTS_PER_TURN)
                    self._loop.remove_reader(self._listening.fileno())  # callers wait in the kernel
                    self._resuming = self._loop.call_later(_RETRY_SECONDS, self._resume)
                return
            if connection.fileno() >= self._crowded_files:  # a new file gets the lowest number
                self._make_room(2)
            with suppress(OSError):  # the caller has left already
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.tasks.add(task := asyncio.create_task(self._serve(connection)))
            task.add_done_callback(self.tasks.discard)

    def _make_room(self, connections: int) -> None:
        self._crowded.log()
        for _ in range(connections):
            self._idle.drop_oldest(_GRACE_SECONDS)

"""Wraps the event loop's transport, for uvicorn."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# More than this is flushed at once, so that back-pressure reaches a writer that never pauses.
_GATHERED_BYTES = 16 * 1024


class GatheringTransport:
    """Sends what one turn of the event loop wrote, in one system call and after that turn.

    Events that were ready together then share a packet, and a step's Python runs in one piece,
    rather than in turns with the kernel's TCP code, which would evict it from the caches.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self.must_linger: Callable[[], bool] | None = None  # if true, `close` only stops writing
        self.is_closing = transport.is_closing
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._gathered = b""
        self._paused = self._held = self._finished = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._gathered:
            self._call_soon(self.flush)
        self._gathered += data
        if len(self._gathered) >= _GATHERED_BYTES:
            self.flush()

    def flush(self) -> None:
        data, self._gathered = self._gathered, b""
        if data and not (self._finished or self._transport.is_closing()):
            self._transport.write(data)

    def finish_writing(self) -> None:
        """Tells the caller that no more will come, and reads on until the caller closes."""
        self.flush()
        self._finished = True
        self._set_reading(paused=False, held=False)
        if self._transport.can_write_eof():  # TLS cannot
            with suppress(OSError, RuntimeError):  # the caller has left
                self._transport.write_eof()

    def close(self) -> None:
        if self.must_linger and self.must_linger():
            self.finish_writing()
        else:
            self.flush()
            self._transport.close()

    def pause_reading(self) -> None:
        self._set_reading(True, self._held)

    def resume_reading(self) -> None:
        self._set_reading(False, self._held)

    def hold_reading(self, held: bool) -> None:
        """A second way to pause, which uvicorn's `resume_reading` does not undo."""
        self._set_reading(self._paused, held)

    def _set_reading(self, paused: bool, held: bool) -> None:
        changed = (paused or held) != (self._paused or self._held)
        self._paused, self._held = paused, held
        if changed and not self._transport.is_closing():
            if paused or held:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

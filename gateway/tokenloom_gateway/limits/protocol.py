"""uvicorn's HTTP protocol, with limits on the size of a request's head and the time that it takes.

uvicorn parses all that arrives, and keeps it. Here its parser gets one small piece at a time.
This class overrides private methods, so pyproject.toml bounds uvicorn's version.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any, cast

from starlette.responses import Response
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.request_ids import REQUEST_ID_HEADER, usable_request_id
from tokenloom_gateway.limits.listener import IdleConnections
from tokenloom_gateway.limits.transport import GatheringTransport

MAX_HEAD_BYTES = 128 * 1024
MAX_HEADERS = 1000
MAX_URL_BYTES = 2**16 - 1  # httptools parses no longer one
SILENCE_SECONDS = 30

_PIECE_BYTES = 16 * 1024
_PIECES_PER_TURN = 4
_BLANK_LINE = b"\r\n\r\n"
_HEADER_BYTES = 128  # what Python needs for a header, besides its text
# A close while the caller is still sending would reset the connection, and lose the refusal.
_LINGER_SECONDS = 5


class BoundedProtocol(HttpToolsProtocol):
    def __init__(
        self,
        idle: IdleConnections,
        error_response: Callable[[str, TokenloomError], Response],
        **options: Any,
    ) -> None:
        """`error_response` gives an error in the dialect of a path."""
        super().__init__(**options)
        self.url, self.headers = b"", []
        self._idle = idle
        self._error_response = error_response
        self._unparsed = bytearray()
        self._parse_is_due = False
        self._head_bytes = 0  # also counts a chunk's size line, and trailers
        self._in_head = self._in_body = False
        self._running: Any = None  # the cycle that is being answered; `cycle` may be the next
        self._refusal: TokenloomError | None = None
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._wire = GatheringTransport(transport)
        self._wire.must_linger = self._answered_before_its_body
        super().connection_made(cast(asyncio.Transport, self._wire))
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        # After a reset uvicorn leaves its timer running, and that holds the last request's memory.
        self._unset_keepalive_if_required()
        self._stop_timer()
        self._idle.discard(self._drop)
        self._unparsed.clear()
        self._abandon_request()
        self._wire.must_linger = None  # a reference cycle
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._refusal:
            self._unparsed += data
            self._parse()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._parse_soon()

    def on_message_begin(self) -> None:
        self._in_head = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:  # uvicorn would add trailers to the headers
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._check_head()
        if not (self._refusal or self._offers_upgrade()):
            self._in_head, self._in_body, self._head_bytes = False, True, 0
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if not self._refusal:
            self._head_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._refusal or not self._in_body:
            return
        self._in_body, self._head_bytes = False, 0
        super().on_message_complete()
        if self._running:
            return
        # The request was answered before its body ended.
        if self.cycle.keep_alive:
            self._set_timer(self.timeout_keep_alive, self._time_out)
        else:
            self._wire.close()

    def on_response_complete(self) -> None:
        self._running = None
        super().on_response_complete()
        if self._running or self.parser is None:
            return
        if self._refusal:
            self._send_refusal(self._refusal)
        elif self._in_head or self._in_body:
            self._await_head()
        else:
            self._idle.add(self._drop, self._held_bytes())
        self._parse_soon()

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._running = cycle
        self._stop_timer()
        self._idle.discard(self._drop)
        super()._start_asgi_task(cycle, app)

    def _offers_upgrade(self) -> bool:
        """Java's HttpClient offers HTTP/2 by default. httptools would then skip the body."""
        asks = self.parser.should_upgrade() and self.parser.should_keep_alive()
        return asks and any(name == b"upgrade" for name, _ in self.headers)

    def _unsupported_upgrade_warning(self) -> None:
        """uvicorn calls this after a head with an upgrade. Parses the head again without it."""
        if self._refusal or not self._in_head:
            super()._unsupported_upgrade_warning()
            return
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b:%b" % header for header in self.headers if header[0] != b"upgrade"]
        self._unparsed[:0] = b"\r\n".join(lines) + _BLANK_LINE
        self._head_bytes = 0

    def _answered_before_its_body(self) -> bool:
        """Without keep-alive, uvicorn closes as a reply ends. The caller may still be sending."""
        return bool(self._in_body and self._running and self._running.response_complete)

    def _parse(self) -> None:
        for _ in range(_PIECES_PER_TURN):
            if not self._may_parse():
                break
            size = self._next_piece_bytes()
            piece = bytes(self._unparsed[:size])
            del self._unparsed[:size]
            self._feed(piece)
        else:
            self._parse_soon()
        self._wire.hold_reading(len(self._unparsed) >= _PIECE_BYTES)
        if not (self._running or self._refusal or self._wire.is_closing()):
            self._await_head()

    def _next_piece_bytes(self) -> int:
        """A piece ends where a head would, so that what follows a head waits here as bytes."""
        if self._in_head and (end := self._unparsed.find(b"\n", 0, 2)) >= 0:
            return end + 1  # the last piece may have ended inside the blank line
        end = self._unparsed.find(_BLANK_LINE, 0, _PIECE_BYTES)
        return _PIECE_BYTES if end < 0 else end + len(_BLANK_LINE)

    def _parse_soon(self) -> None:
        def parse() -> None:
            self._parse_is_due = False
            if self._unparsed:
                self._parse()

        if self._unparsed and not self._parse_is_due:
            self._parse_is_due = True
            self.loop.call_soon(parse, context=Context())  # free of the last request's variables

    def _may_parse(self) -> bool:
        if not self._unparsed or self.pipeline or self._wire.is_closing():
            return False
        if self._in_body:
            return True
        self._wire.flush()  # a caller that leaves its replies unread gets no more of them
        return not (self._running or self.flow.write_paused)

    def _feed(self, piece: bytes) -> None:
        self._head_bytes += len(piece)
        if self._head_bytes > MAX_HEAD_BYTES:
            part = "trailers" if self._in_body else "URL and headers"
            problem = f"the request's {part} are larger than the limit of {MAX_HEAD_BYTES} bytes"
            self._refuse(Reason.HEADERS_TOO_LARGE.error(problem))
            return
        super().data_received(piece)
        if self._in_head:
            self._check_head()

    def _check_head(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            problem = f"the request has more than the limit of {MAX_HEADERS} headers"
            self._refuse(Reason.HEADERS_TOO_LARGE.error(problem))
        elif len(self.url) > MAX_URL_BYTES:
            problem = f"the URL is longer than the limit of {MAX_URL_BYTES} bytes"
            self._refuse(Reason.HEADERS_TOO_LARGE.error(problem))

    def _held_bytes(self) -> int:
        headers = sum(_HEADER_BYTES + len(name) + len(value) for name, value in self.headers)
        return len(self._unparsed) + self._head_bytes + len(self.url) + headers

    def _await_head(self) -> None:
        if not self._timer or (self._in_head and self._seconds_left() > SILENCE_SECONDS):
            self._set_timer(SILENCE_SECONDS, self._time_out)
        self._idle.add(self._drop, self._held_bytes())

    def _seconds_left(self) -> float:
        return self._deadline - self.loop.time()

    def _time_out(self) -> None:
        if self._in_head or not self.cycle:
            problem = f"the request's headers took longer than the limit of {SILENCE_SECONDS} s"
            self._refuse(Reason.REQUEST_TIMEOUT.error(problem))
        else:  # the last request has had its answer
            self._wire.close()

    def _refuse(self, error: TokenloomError) -> None:
        if self._refusal:
            return
        self._refusal = error
        self._unparsed.clear()
        if self._in_body and self.cycle.response_started:
            self._wire.close()
            return
        if self._in_body:
            self._abandon_request()
        if not self._running:  # otherwise it is sent after the running request's answer
            self._send_refusal(error)

    def _abandon_request(self) -> None:
        if cycle := self._running:
            self._running, cycle.disconnected = None, True
            cycle.message_event.set()

    def _send_refusal(self, error: TokenloomError) -> None:
        if self._wire.is_closing():
            return
        response = self._error_response(self.url.partition(b"?")[0].decode("latin-1"), error)
        response.headers.update({"connection": "close", REQUEST_ID_HEADER: usable_request_id("")})
        headers = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        self._wire.write(STATUS_LINE[response.status_code] + headers + b"\r\n" + response.body)
        self._wire.finish_writing()
        self._set_timer(_LINGER_SECONDS, self._drop)
        self._idle.add(self._drop, self._held_bytes())

    def _drop(self) -> None:
        """Frees memory now, as thousands more connections may be read before `connection_lost`."""
        self._wire.abort()
        self._unparsed.clear()
        self.parser, self.url = None, b""  # type: ignore[assignment]
        self.headers.clear()

    def _set_timer(self, seconds: float, action: Callable[[], object]) -> None:
        self._stop_timer()
        self._deadline = self.loop.time() + seconds
        self._timer = self.loop.call_later(seconds, action)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

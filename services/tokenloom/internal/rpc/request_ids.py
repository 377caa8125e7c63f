"""The id that names one request in every service's logs, and the trace that it is part of."""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

REQUEST_ID_HEADER = "x-request-id"

_TRACE_HEADERS = {
    "traceparent": re.compile(r"[\da-f]{2}-[\da-f]{32}-[\da-f]{16}-[\da-f]{2}", re.ASCII),
    "tracestate": re.compile(r"[ -~]{1,512}"),
}
_current: ContextVar["Origin | None"] = ContextVar("origin", default=None)


def usable_request_id(offered: str) -> str:
    """The caller's id if it is safe in a header and a log line, or else a new one."""
    return offered if re.fullmatch(r"[\w.:/=+-]{1,128}", offered, re.ASCII) else uuid.uuid4().hex


def usable_trace_context(offered: Mapping[str, Any]) -> dict[str, str]:
    """W3C's two headers, if they are well formed."""
    return {
        name: value
        for name, form in _TRACE_HEADERS.items()
        if (value := offered.get(name)) and form.fullmatch(value)
    }


@dataclass(frozen=True)
class Origin:
    """On whose behalf something is done. Both parts are safe to log and to pass on."""

    request_id: str
    trace_context: Mapping[str, str]

    @staticmethod
    def of(headers: Mapping[str, Any]) -> "Origin":
        """From HTTP headers or gRPC metadata."""
        request_id = usable_request_id(headers.get(REQUEST_ID_HEADER, ""))
        return Origin(request_id, usable_trace_context(headers))

    @staticmethod
    def current() -> "Origin | None":
        """The origin of the request that this task is serving."""
        return _current.get()

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def trace_id(self) -> str:
        return self.trace_context.get("traceparent", "")[3:35]

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return ((REQUEST_ID_HEADER, self.request_id), *self.trace_context.items())

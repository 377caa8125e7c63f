"""Log lines, as text or JSON. Whatever a message holds, it cannot pass for another line."""

import json
import logging
from collections.abc import Mapping, MutableMapping
from datetime import UTC, datetime
from typing import Any

from tokenloom.internal.rpc.request_ids import Origin

REQUEST_LOG = logging.getLogger("tokenloom.requests")
# A long task's state each second, and "" at its end. It is for a supervisor, and is never printed.
PROGRESS_LOG = logging.getLogger("tokenloom.progress")


def log_request(
    origin: Origin, what: str, fields: Mapping[str, object], level: int = logging.INFO
) -> None:
    """`fields` become KEY=VALUE in text, and members in JSON."""
    if trace_id := origin.trace_id:
        fields = {**fields, "trace_id": trace_id}
    extra = {"request_id": origin.request_id, "fields": fields}
    REQUEST_LOG.log(level, "request %s %s", origin.request_id, what, extra=extra)


class RequestLog(logging.LoggerAdapter[logging.Logger]):
    """Its messages follow "request ID", and have that id as a member in JSON."""

    def __init__(self, logger: logging.Logger, request_id: str) -> None:
        super().__init__(logger, {"request_id": request_id})
        self._prefix = f"request {request_id}"

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> Any:
        return super().process(f"{self._prefix} {msg}", kwargs)


class TextFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value}" for key, value in getattr(record, "fields", {}).items())
        time = self.formatTime(record, "%H:%M:%S")
        lines = [f"{time} {self._role}: {record.getMessage()}{fields}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n  ".join(map(escape_unprintable, lines))


class JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._role,
            "message": record.getMessage(),
        }
        if request_id := getattr(record, "request_id", None):
            line["request_id"] = request_id
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def escape_unprintable(text: str) -> str:
    """Text from files, workers and callers must neither drive a terminal nor start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)

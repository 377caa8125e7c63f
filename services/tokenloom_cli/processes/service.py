"""Runs a service in this process, alone or under a supervisor."""

import asyncio
import importlib.util
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from tokenloom_service.open_files import raise_file_limit, watch_open_files
from tokenloom_service.process import OnReady, ServiceError
from tokenloom_service.settings import Monitored, Traced
from tokenloom_service.telemetry.logs import PROGRESS_LOG, REQUEST_LOG, JsonFormatter, TextFormatter

# A socket on which a child reports to its supervisor, and learns of its death.
SUPERVISOR_FD_VARIABLE = "TOKENLOOM_SUPERVISOR_FD"
_ORPHAN_SECONDS = 3
_PLAIN = Monitored()


def configure_logging(role: str, settings: Monitored = _PLAIN) -> None:
    handler, as_json = logging.StreamHandler(), settings.log_format == "json"
    handler.setFormatter(JsonFormatter(role) if as_json else TextFormatter(role))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(as_json)
    if isinstance(settings, Traced) and settings.no_request_log:
        REQUEST_LOG.setLevel(logging.WARNING)
    for package in ("", "_cli", "_gateway", "_registry", "_service", "_store", "_worker"):
        logging.getLogger(f"tokenloom{package}").setLevel(logging.INFO)


def report_error(error: Exception, settings: Monitored) -> None:
    if settings.log_format == "json":
        logging.error("%s", error)
    else:
        print(f"error: {error}", file=sys.stderr)


def require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        raise ServiceError(
            "a worker needs torch, unless it has --upstream: install tokenloom in place of "
            "tokenloom-slim"
        )


class SupervisorLine:
    """This process's end of the socket, if it has a supervisor. It ends when that is gone."""

    def __init__(self) -> None:
        self.socket = None
        if descriptor := os.environ.pop(SUPERVISOR_FD_VARIABLE, None):
            self.socket = socket.socket(fileno=int(descriptor))
            threading.Thread(target=_die_with, args=(self.socket,), daemon=True).start()

    def tell(self, **message: object) -> None:
        if self.socket:
            with suppress(OSError):
                self.socket.sendall(json.dumps(message).encode() + b"\n")


class _ProgressHandler(logging.Handler):
    def __init__(self, supervisor: SupervisorLine) -> None:
        super().__init__()
        self._supervisor = supervisor

    def emit(self, record: logging.LogRecord) -> None:
        self._supervisor.tell(progress=record.getMessage())


def run_service(
    role: str,
    serve: Callable[[OnReady], Coroutine[Any, Any, None]],
    settings: Monitored = _PLAIN,
    line: SupervisorLine | None = None,
) -> NoReturn:
    import uvloop

    configure_logging(role, settings)
    raise_file_limit()
    supervisor = line or SupervisorLine()
    PROGRESS_LOG.addHandler(_ProgressHandler(supervisor))
    PROGRESS_LOG.setLevel(logging.DEBUG)
    PROGRESS_LOG.propagate = False

    async def run() -> None:
        # Until the service takes signals over, Ctrl-C ends it at once, even inside a download.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        watching = asyncio.create_task(watch_open_files())
        try:
            await serve(lambda ports: supervisor.tell(ports=ports))
        except ServiceError as error:
            supervisor.tell(error=str(error))
            if not supervisor.socket:
                report_error(error, settings)
            _exit(1)
        except Exception as error:
            logging.exception("crashed")
            supervisor.tell(error=f"{type(error).__name__}: {error}")
            _exit(1)
        watching.cancel()
        _exit(0)

    uvloop.run(run())
    raise AssertionError("unreachable")


def _exit(status: int) -> NoReturn:
    # An orderly exit would free the weights under kernels that may still be running on them.
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def _die_with(supervisor: socket.socket) -> None:
    with suppress(OSError):
        supervisor.recv(1)  # nothing is ever sent: this returns when the supervisor is gone
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)

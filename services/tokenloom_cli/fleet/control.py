"""How `tokenloom reload` reaches `serve`: a Unix socket, in a folder that only the user can enter.

`serve` first says who it is. After the line "reload" it sends its progress, and then the result.
Each of its messages is a line of JSON.
"""

import asyncio
import json
import logging
import os
import socket
import stat
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from io import BufferedRWPair
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom_service.process import ServiceError

log = logging.getLogger(__name__)

# Begins a reload that reports to the given function. The task gives a failure's cause, or "".
Begin = Callable[[Callable[[str], None]], asyncio.Task[str]]

_RELOAD = b"reload\n"
_GREETING_SECONDS = 10


class _Running(NamedTuple):
    pid: int
    config: str | None
    line: BufferedRWPair


@asynccontextmanager
async def listening(config: Path | None, begin: Begin) -> AsyncIterator[None]:
    with ExitStack() as cleanup:
        try:
            path = _private_folder() / f"{os.getpid()}.sock"
            server = await asyncio.start_unix_server(partial(_answer, config, begin), path)
            cleanup.callback(path.unlink, missing_ok=True)
            cleanup.callback(server.close)
        except (OSError, ServiceError) as error:
            log.warning("`tokenloom reload` will not find this serve, so send SIGHUP: %s", error)
        yield


def reload(config: Path | None, pid: int | None) -> None:
    with ExitStack() as cleanup:
        try:
            running = _choose(list(_all_running(cleanup)), config, pid)
            running.line.write(_RELOAD)
            running.line.flush()
            for message in map(json.loads, running.line):
                if "progress" in message:
                    print(message["progress"], flush=True)
                elif message["failure"]:
                    raise ServiceError(message["failure"])
                else:
                    return
        except OSError as error:
            raise ServiceError(f"cannot talk to serve: {error}") from error
    raise ServiceError("serve stopped before the reload ended")


async def _answer(
    config: Path | None, begin: Begin, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    def send(**message: Any) -> None:
        if not writer.is_closing():
            writer.write(json.dumps(message).encode() + b"\n")

    send(pid=os.getpid(), config=config and str(config))
    with suppress(OSError, ValueError, asyncio.CancelledError):
        if await reader.readline() == _RELOAD:
            send(failure=await begin(lambda line: send(progress=line)))
    writer.close()


def _private_folder() -> Path:
    parent = os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()
    folder = Path(parent, f"tokenloom-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    facts = folder.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        raise ServiceError(f"{folder} must be a folder that only this user can enter")
    return folder


def _all_running(cleanup: ExitStack) -> Iterator[_Running]:
    for path in sorted(_private_folder().glob("*.sock")):
        connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(_GREETING_SECONDS)
        try:
            connection.connect(str(path))
            line = cleanup.enter_context(connection.makefile("rwb"))
            greeting = json.loads(line.readline())
        except ConnectionRefusedError:  # its serve was killed
            path.unlink(missing_ok=True)
        except (OSError, ValueError):
            log.warning("the serve with pid %s does not answer", path.stem)
        else:
            connection.settimeout(None)
            yield _Running(greeting["pid"], greeting["config"], line)


def _choose(running: list[_Running], config: Path | None, pid: int | None) -> _Running:
    if not running:
        raise ServiceError(
            f"no `tokenloom serve` is running, as far as {_private_folder()} shows. For one of "
            "another user, or with another XDG_RUNTIME_DIR, send it SIGHUP"
        )
    meant = [
        each
        for each in running
        if pid in (None, each.pid)
        and (not config or (each.config and Path(each.config).resolve() == config.resolve()))
    ]
    if len(meant) != 1:
        listed = ", ".join(f"{each.pid} ({each.config or 'no config'})" for each in running)
        raise ServiceError(f"choose one running serve with --config FILE or --pid: {listed}")
    return meant[0]

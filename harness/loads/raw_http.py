"""HTTP on bare sockets, and what it costs the process at the other end."""

import http.client
import json
import re
import socket
from pathlib import Path

KIB, MIB = 2**10, 2**20


def connect(port, data=b""):
    connection = socket.create_connection(("127.0.0.1", int(port)), timeout=60)
    connection.sendall(data)
    return connection


def head(method="GET", path="/livez", *headers, end=b"\r\n"):
    lines = [f"{method} {path} HTTP/1.1", "Host: x", *headers]
    return "".join(f"{line}\r\n" for line in lines).encode() + end


def reply(connection):
    """The next reply's status and JSON. It reads no further, so that the next can be read too."""
    response = http.client.HTTPResponse(connection)
    response.fp = connection.makefile("rb", buffering=1)
    response.begin()
    return response.status, json.loads(response.read())


def is_closed(connection):
    """Waits for the server to close it, and discards what comes first."""
    try:
        while connection.recv(MIB):
            pass
    except ConnectionResetError:
        pass
    return True


class PeakMemory:
    """How far a service's resident memory has risen since this was made, at its highest."""

    def __init__(self, service):
        self._folder = Path(f"/proc/{service.process.pid}")
        (self._folder / "clear_refs").write_text("5")  # resets the peak
        self._before = self._peak()

    @property
    def added_mb(self):
        return (self._peak() - self._before) / 1e6

    def _peak(self):
        return int(re.search(r"VmHWM:\s+(\d+)", (self._folder / "status").read_text())[1]) * KIB

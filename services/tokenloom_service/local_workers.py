"""Finds the process of a worker that runs on this machine.

An address cannot identify a process: a worker on another machine can also be at 127.0.0.1:21002,
and a container's port can belong to a proxy. So each worker holds a socket that is named after its
random id, and the kernel says which process holds it. Nothing listens on that socket.
"""

import socket

import psutil

_PREFIX = "tokenloom-worker-"


def mark_process(worker_id: str) -> socket.socket:
    """This process is found for as long as the result stays open."""
    mark = socket.socket(socket.AF_UNIX)
    mark.bind(f"\0{_PREFIX}{worker_id}")  # an abstract name, which leaves no file behind
    return mark


def process_ids() -> dict[str, int]:
    """By worker id. Another user's workers are left out, as are those in another network."""
    sockets = ((str(each.laddr), each.pid) for each in psutil.net_connections("unix"))
    return {
        name.removeprefix(f"@{_PREFIX}"): pid
        for name, pid in sockets
        if pid and name.startswith(f"@{_PREFIX}")
    }

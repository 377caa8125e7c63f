"""Keeps the cache's folder within its bounds.

A process holds a shared lock on each file that it maps or builds, and such a file is never evicted.
An entry's modification time is that of its last use.
"""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from tokenloom_worker.resources import GIB

ENTRY, PARTIAL = ".entry", ".partial"
SILENT_SECONDS = 20.0  # a builder that has not touched its file for this long is frozen or dead
_IN_MEMORY = ("tmpfs", "ramfs")
_LOCK_TRIES = 20


class NoRoomError(OSError):
    pass


def hold(file: IO[bytes]) -> None:
    """Takes a shared lock if it can. Without one, the file may be evicted, but stays mapped."""
    for _ in range(_LOCK_TRIES):
        with suppress(OSError):  # `is_held` takes the lock for a moment
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return
        time.sleep(0.005)


def is_held(path: Path) -> bool:
    try:
        with path.open("r+b") as file:  # NFS locks only a file that is open for writing
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def refuse_tmpfs(folder: Path) -> None:
    """Refuses a folder on tmpfs, which would keep the weights in memory after the workers end."""
    place = folder.resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((mounts[path] for path in (place, *place.parents) if path in mounts), "")
    if kind in _IN_MEMORY:
        raise NoRoomError(f"it is in memory, on {kind}")


def make_room(folder: Path, limit_bytes: int, more_bytes: int = 0) -> None:
    """Evicts the least recently used entries, or none if that would not be enough."""
    files = _live_files(folder)
    # A builder's file is sparse, and as long as the room that it has reserved.
    ours = sum(stat.st_size for stat in files.values())
    disk = shutil.disk_usage(folder).free + sum(512 * stat.st_blocks for stat in files.values())
    bound = min(limit_bytes, disk // 2)
    excess, evicted = ours + more_bytes - bound, []
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
        if excess > 0 and path.suffix == ENTRY and not is_held(path):
            evicted.append(path)
            excess -= files[path].st_size
    if excess > 0:
        what = "--weight-cache-gb" if bound == limit_bytes else "half of the disk's free room"
        needed = f"{(bound + excess) / GIB:.3g} GiB with the entries that are in use"
        raise NoRoomError(f"it would hold {needed}, and {what} is {bound / GIB:.3g} GiB")
    for path in evicted:
        path.unlink(missing_ok=True)


def _live_files(folder: Path) -> dict[Path, os.stat_result]:
    """The cache's files, after removing dead builders' partial files.

    Some shared file systems grant every lock, so a partial file must also be silent.
    """
    files = {}
    for path in (path for path in folder.iterdir() if path.suffix in (ENTRY, PARTIAL)):
        with suppress(FileNotFoundError):
            stat = path.stat()
            is_silent = path.suffix == PARTIAL and time.time() - stat.st_mtime > SILENT_SECONDS
            if is_silent and not is_held(path):
                path.unlink()
            else:
                files[path] = stat
    return files

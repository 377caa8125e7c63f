"""Finds an entry, or builds it once among all the processes that want it.

The builder is whoever creates KEY.partial, which it renames to KEY.entry when that is complete.
No failure here stops a start.
"""

import hashlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

import tokenloom_worker
from tokenloom_worker import progress, resources
from tokenloom_worker.loading.weight_cache import room
from tokenloom_worker.loading.weight_cache.entry import VERSION, DamageError, Entry, Writer

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_UNLOCKED_SECONDS = 2.0  # a builder locks its file just after it has created it
_HEARTBEAT_SECONDS = 0.5
_GROWTH_BYTES = 2**16

Build = Callable[[Writer], object]  # adds the tensors, and returns the index


def key_of(*parts: object) -> str:
    """The key covers all the worker's source, so any change to a reader or a layout changes it."""
    described = json.dumps([VERSION, _revision(), sys.byteorder, parts], default=str)
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def default_folder() -> Path:
    return resources.cache_folder() / "weights"


class Store:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder, self._limit_bytes = folder, limit_bytes
        self._has_warned = False

    def is_in_use(self, key: str) -> bool:
        return room.is_held(self._path(key))

    def find(self, key: str) -> Entry | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                room.hold(file)
                try:
                    entry = Entry(file, key)
                except DamageError as damage:
                    log.warning("%s is damaged (%s), so it is built again", path, damage)
                    _remove(path, os.fstat(file.fileno()))
                    return None
        except OSError as error:
            log.debug("no usable entry in %s: %r", path, error)
            return None
        with suppress(OSError):  # a read-only folder
            os.utime(path)
            room.make_room(self.folder, self._limit_bytes)
        return entry

    def fetch(self, key: str, expected_bytes: int, build: Build) -> Entry | None:
        """None if the entry is absent and cannot be written."""
        partial = self._path(key).with_suffix(room.PARTIAL)
        try:
            while not (entry := self.find(key)):
                room.refuse_tmpfs(self.folder)
                self.folder.mkdir(parents=True, exist_ok=True)
                try:  # a private model stays private
                    descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                except FileExistsError:
                    _wait_for_builder(partial)
                    continue
                with os.fdopen(descriptor, "r+b") as file:
                    own = os.fstat(descriptor)
                    try:
                        room.hold(file)
                        return self.find(key) or self._build(
                            key, file, partial, expected_bytes, build
                        )
                    finally:
                        _remove(partial, own)
        except (OSError, DamageError) as error:
            self._warn(getattr(error, "strerror", None) or str(error))
        return entry

    def _build(
        self, key: str, file: IO[bytes], partial: Path, expected_bytes: int, build: Build
    ) -> Entry:
        reserved = 0

        def reserve(size: int) -> None:
            nonlocal reserved
            if size > reserved:
                size += size // 64 + _GROWTH_BYTES
                room.make_room(self.folder, self._limit_bytes, size - reserved)
                os.ftruncate(file.fileno(), reserved := size)
                room.make_room(self.folder, self._limit_bytes)  # a rival may have reserved too

        reserve(expected_bytes)
        writer = Writer(file, key, reserve)
        with progress.repeating("heartbeat", _HEARTBEAT_SECONDS, lambda: _touch(file)):
            writer.finish(build(writer))
        if _is_same(partial, os.fstat(file.fileno())):
            partial.rename(self._path(key))
        elif theirs := self.find(key):  # this process was frozen, and another took over
            return theirs
        return Entry(file, key)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}{room.ENTRY}"

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            log.warning(
                "the weights are prepared at every start, and replicas do not share them: cannot "
                "write to %s (%s). Make room, or set NUMBA_CACHE_DIR to a writable folder on a "
                "disk. --weight-cache-gb 0 turns this cache off.",
                self.folder,
                cause,
            )
        self._has_warned = True


def _touch(file: IO[bytes]) -> None:
    """Tells waiting workers that a large matrix or a slow flush is not a freeze."""
    with suppress(OSError):  # the builder's next write reports it
        os.utime(file.fileno())


def _wait_for_builder(partial: Path) -> None:
    """Returns once the file has gone. Removes the file itself if its builder is dead or frozen."""
    with suppress(FileNotFoundError):
        seen, since = partial.stat(), time.monotonic()

        def state() -> str:
            return progress.in_bytes(512 * seen.st_blocks, seen.st_size)

        with progress.reporting("another worker is packing the weights", state):
            while True:
                time.sleep(_POLL_SECONDS)
                stat = partial.stat()
                if (stat.st_ino, stat.st_mtime_ns) != (seen.st_ino, seen.st_mtime_ns):
                    seen, since = stat, time.monotonic()
                silence = time.monotonic() - since
                if silence > room.SILENT_SECONDS or (
                    silence > _UNLOCKED_SECONDS and not room.is_held(partial)
                ):
                    log.info("the worker that was writing %s has stopped", partial)
                    return _remove(partial, stat)


def _is_same(path: Path, stat: os.stat_result) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), stat)
    return False


def _remove(path: Path, stat: os.stat_result) -> None:
    """Removes the file that `stat` describes, unless another file has taken its name."""
    if _is_same(path, stat):
        path.unlink(missing_ok=True)


@cache
def _revision() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(tokenloom_worker.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()

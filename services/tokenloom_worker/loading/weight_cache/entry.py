"""One file of the cache: tensors, an index in JSON, and a trailer with the checksum of both."""

import json
import mmap
import os
import struct
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import torch
from xxhash import xxh3_64

from tokenloom_worker import progress
from tokenloom_worker.numerics import dtype_name

VERSION = 1  # part of every key, so no release opens another version's entry
_TRAILER = struct.Struct("<QQ")  # where the index starts, and the checksum
_ALIGNMENT = 64  # a cache line
# Linux gives a file huge pages only where one write covers a whole page.
_WRITE_BYTES = 2**21
_CHECK_BYTES = 2**26

Place = tuple[int, str, list[int]]  # a tensor's offset, dtype and shape


class DamageError(Exception):
    pass


class Writer:
    """Writes with system calls. Through a mapping, a full disk would kill the process."""

    def __init__(self, file: IO[bytes], key: str, reserve: Callable[[int], None]) -> None:
        """`reserve` is called with each size that the file is about to reach."""
        self._file, self._reserve = file, reserve
        self._checksum, self._pending, self._size = xxh3_64(key.encode()), bytearray(), 0

    def add(self, tensor: torch.Tensor) -> Place:
        self._append(bytes(-self._size % _ALIGNMENT))
        place = self._size, dtype_name(tensor.dtype), list(tensor.shape)
        self._append(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        return place

    def finish(self, index: object) -> None:
        start = self._size
        self._append(json.dumps(index).encode())
        self._append(_TRAILER.pack(start, self._checksum.intdigest()))
        self._file.write(self._pending)
        self._file.truncate(self._size)
        self._file.flush()
        os.fsync(self._file.fileno())  # a network file system reports its errors only now

    def _append(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        self._size += len(rest)
        self._reserve(self._size)
        self._checksum.update(rest)
        while len(rest) >= (room := _WRITE_BYTES - len(self._pending)):
            self._pending += rest[:room]
            self._file.write(self._pending)
            self._pending, rest = bytearray(), rest[room:]
        self._pending += rest


class Entry:
    """One read-only mapping. The mapping and `file`'s lock last as long as any of its tensors."""

    def __init__(self, file: IO[bytes], key: str) -> None:
        if (end := os.fstat(file.fileno()).st_size - _TRAILER.size) <= 0:
            raise DamageError("it is cut short")
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel without huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
        start, checksum = _TRAILER.unpack(pages[end:])
        # This also brings every page in, so that no request waits for the disk.
        if start >= end or _checksum(memoryview(pages)[:end], key) != checksum:
            raise DamageError("its checksum is wrong")
        try:
            self.index: Any = json.loads(pages[start:end])
        except ValueError as error:
            raise DamageError("its trailer is wrong") from error
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            self._bytes = torch.frombuffer(pages, dtype=torch.uint8)

    def tensor(self, place: Place) -> torch.Tensor:
        """The tensor is mapped read-only, so writing to it would kill the process."""
        offset, name, shape = place
        dtype = getattr(torch, name)
        size = torch.Size(shape).numel() * dtype.itemsize
        return self._bytes[offset : offset + size].view(dtype).view(shape)


def _checksum(data: memoryview, key: str) -> int:
    """The checksum covers the key too, so an entry is valid under one name only."""
    checksum, done = xxh3_64(key.encode()), 0
    with progress.reporting("reading cached weights", lambda: progress.in_bytes(done, len(data))):
        for done in range(0, len(data), _CHECK_BYTES):
            checksum.update(data[done : done + _CHECK_BYTES])
    return checksum.intdigest()

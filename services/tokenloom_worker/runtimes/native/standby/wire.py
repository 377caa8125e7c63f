"""KV blocks on the wire: checksummed, in requests of a bounded size, with a state in pieces."""

import threading
import time
import zlib
from typing import NamedTuple

from tokenloom.internal.rpc import failures
from tokenloom.v1 import worker_pb2 as pb
from tokenloom_worker.kv_cache import Pool
from tokenloom_worker.runtimes.native.standby.blocks import FORGET_SECONDS, Copies, Export

_DIGEST_BYTES = 32
_MESSAGE_BYTES = _PIECE_BYTES = 8 * 2**20
_MAX_UNFINISHED_BYTES, _LEAST_UNFINISHED_STATES = 256 * 2**20, 2
_NUMBERS = {
    Pool.FULL: pb.KV_POOL_UNSPECIFIED,
    Pool.WINDOW: pb.KV_POOL_WINDOW,
    Pool.STATE: pb.KV_POOL_STATE,
}
_POOLS = {number: pool for pool, number in _NUMBERS.items()}


class Part(NamedTuple):
    pool: Pool
    block: int  # its index in the context
    piece: int
    data: bytes | memoryview


def checksum(digest: bytes, data: bytes, pool: Pool = Pool.FULL, piece: int = 0) -> int:
    place = b"" if pool is Pool.FULL else f"{pool.value} {piece}".encode()
    return zlib.crc32(data, zlib.crc32(digest + place))


def in_messages(export: Export) -> list[list[Part]]:
    """At least one message, since even an empty message renews the standby's copies."""
    messages: list[list[Part]] = [[]]
    size = 0
    for pool, blocks in export.copies.items():
        for index, data in blocks.items():
            step = _PIECE_BYTES if pool is Pool.STATE else len(data)
            for piece, at in enumerate(range(0, len(data), step)):
                part = Part(pool, index, piece, memoryview(data)[at : at + step])
                if size and size + len(part.data) > _MESSAGE_BYTES:
                    messages.append([])
                    size = 0
                messages[-1].append(part)
                size += len(part.data)
    return messages


def to_request(header: pb.StandByRequest, export: Export, parts: list[Part]) -> pb.StandByRequest:
    request = pb.StandByRequest(digests=b"".join(export.digests))
    request.MergeFrom(header)
    for pool, index, piece, view in parts:
        crc = checksum(export.digests[index], data := bytes(view), pool, piece)
        request.blocks.add(index=index, data=data, checksum=crc, pool=_NUMBERS[pool], piece=piece)
    return request


def from_request(
    request: pb.StandByRequest, sizes: dict[Pool, int]
) -> tuple[list[bytes], list[Part]]:
    """The context's digests, and the parts. Raises TokenloomError if a part is damaged."""
    joined, parts = request.digests, []
    digests = [joined[at : at + _DIGEST_BYTES] for at in range(0, len(joined), _DIGEST_BYTES)]
    for block in request.blocks:
        pool, index, piece, data = _POOLS.get(block.pool), block.index, block.piece, block.data
        if not (
            pool
            and index < len(digests)
            and 0 < len(data) == _length(pool, piece, sizes[pool])
            and block.checksum == checksum(digests[index], data, pool, piece)
        ):
            raise failures.invalid("blocks", f"hold a damaged copy of block {index}")
        parts.append(Part(pool, index, piece, data))
    return digests, parts


def _length(pool: Pool, piece: int, block_bytes: int) -> int:
    if pool is Pool.STATE:
        return min(_PIECE_BYTES, block_bytes - piece * _PIECE_BYTES)
    return 0 if piece else block_bytes


class Assembly:
    """Keeps a state's pieces until all have come."""

    def __init__(self, state_bytes: int) -> None:
        self._lock = threading.Lock()  # requests are unpacked on several threads
        self._pieces = -(-state_bytes // _PIECE_BYTES)
        self._most = max(_LEAST_UNFINISHED_STATES, _MAX_UNFINISHED_BYTES // max(1, state_bytes))
        # By digest, oldest first: when the first piece came, and the pieces.
        self._unfinished: dict[bytes, tuple[float, dict[int, bytes | memoryview]]] = {}

    def add(self, digests: list[bytes], parts: list[Part]) -> Copies:
        """The blocks that are now whole."""
        copies: Copies = {pool: {} for pool in Pool}
        for pool, index, piece, data in parts:
            if pool is not Pool.STATE:
                copies[pool][index] = bytes(data)
                continue
            with self._lock:
                _, pieces = self._unfinished.setdefault(digests[index], (time.monotonic(), {}))
                pieces[piece] = data
                if len(pieces) < self._pieces:
                    continue
                del self._unfinished[digests[index]]
            copies[pool][index] = b"".join(pieces[n] for n in range(self._pieces))
        self.forget_stale()
        return copies

    def forget_stale(self) -> None:
        """Drops the pieces that a dead sender has left behind."""
        oldest = time.monotonic() - FORGET_SECONDS
        with self._lock:
            latest = list(self._unfinished.items())[-self._most :]
            self._unfinished = {digest: entry for digest, entry in latest if entry[0] > oldest}

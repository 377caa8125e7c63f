"""A worker's KV blocks, as they leave and enter its cache. The pool is the engine thread's."""

import time
import zlib
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.kv_cache import BLOCK_LAYOUT_VERSION, BLOCK_TOKENS
from tokenloom_worker.loading.loaded import LoadedModel

DIGEST_BYTES = 32
RENEW_SECONDS = 2.0
# A copy that nobody has renewed for this long belongs to a generation that has ended or moved.
FORGET_SECONDS = 10.0
_MOST_BLOCK_BYTES = 30 * 2**20  # a block must fit in one message


class Export(NamedTuple):
    digests: list[bytes]  # of the full blocks that the cache has of a sequence
    blocks: dict[int, bytes]  # some of those blocks, by index


def checksum(digest: bytes, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(digest))


class Blocks:
    def __init__(self, model: LoadedModel, manager: CacheManager) -> None:
        assert model.backend.network
        self._cache = model.backend.network.cache
        self._pool = manager.pool
        info, spec = model.info, self._cache.spec
        self.block_bytes = spec.block_bytes
        self.format = f"{info.model_fingerprint} {info.numerics_id} {BLOCK_LAYOUT_VERSION} "
        self.format += f"{spec.dtype} {spec.block_bytes}"
        # Rank 0 of a split model has only its own heads.
        whole = spec.paged and model.backend.ranks.count == 1 and not manager.other_pools
        self.movable = whole and spec.block_bytes <= _MOST_BLOCK_BYTES

    def export(self, sequence: Sequence, first: int, most: int) -> Export:
        found = sequence.blocks[: sequence.computed // BLOCK_TOKENS]
        if not sequence.blocks:  # it is paused or preempted, and left its blocks in the cache
            full_blocks = range(len(sequence.token_ids) // BLOCK_TOKENS)
            found = self._pool.find(map(sequence.digest, full_blocks))
        wanted = range(first, min(len(found), first + most))
        return Export(
            [sequence.digest(index) for index in range(len(found))],
            {index: self._cache.export_block(found[index]) for index in wanted},
        )

    def keep(
        self, digests: list[bytes], blocks: Mapping[int, bytes], share: float
    ) -> tuple[int, bool]:
        """Returns how many of the context's blocks the cache has, and whether it takes no more."""
        pool, now = self._pool, time.monotonic()
        most, stale_before = int(share * pool.size), now - FORGET_SECONDS
        if blocks:
            pool.renew(pool.find(digests), now)  # or the new blocks could evict the context's head
        for index, data in blocks.items():
            if not pool.find([digests[index]]) and pool.has_room_for_a_copy(most, stale_before):
                fill = partial(self._cache.import_block, data=data)
                pool.add_copy(digests[index], most, now, fill)
        pool.renew(held := pool.find(digests), now)
        return len(held), not pool.has_room_for_a_copy(most, stale_before)

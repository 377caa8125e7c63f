"""Exports and imports a worker's KV blocks. Only the engine's thread may touch the pools.

A resume needs every block of the full pool, but only the context's tail in the other pools: the
blocks of the last window, and one recurrent state.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from tokenloom.v1.worker_pb2 import StandByResponse
from tokenloom_worker.engine.cache.block_pool import BlockPool
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.kv_cache import BLOCK_LAYOUT_VERSION, BLOCK_TOKENS, Pool
from tokenloom_worker.loading.loaded import LoadedModel

RENEW_SECONDS = 2.0
# A copy that nobody has renewed for this long belongs to a generation that has ended or moved.
FORGET_SECONDS = 10.0
_MAX_BLOCK_BYTES = 30 * 2**20  # a block must fit in one message
# A caller may resume a little before the last block that was copied, and so need an earlier window.
_SPARE_WINDOW_BLOCKS = 4

Copies = dict[Pool, dict[int, bytes]]  # by their index in the context


@dataclass
class Export:
    digests: list[bytes]  # of the sequence's full blocks that are in the cache
    copies: Copies = field(default_factory=lambda: {pool: {} for pool in Pool})
    resumable: int | None = None  # set if the copies complete a tail, which ends at this block

    @property
    def size(self) -> int:
        return sum(len(data) for blocks in self.copies.values() for data in blocks.values())


class Blocks:
    def __init__(self, model: LoadedModel, manager: CacheManager) -> None:
        assert model.backend.network
        self._cache = model.backend.network.cache
        self._manager = manager
        info, spec = model.info, self._cache.spec
        self.sizes = {pool: spec.bytes_in(pool) for pool in Pool}
        # The pools that have a tail, with its length in blocks.
        self._tails: dict[Pool, tuple[BlockPool, int]] = {}
        if manager.windows:
            self._tails[Pool.WINDOW] = manager.windows.pool, manager.windows.reach
        if manager.states:
            self._tails[Pool.STATE] = manager.states.pool, 1
        self.has_tails = bool(self._tails)
        self.format = f"{info.model_fingerprint} {info.numerics_id} {BLOCK_LAYOUT_VERSION} "
        self.format += f"{spec.dtype} {spec.block_bytes}"
        self.format += "".join(f" {pool.value} {self.sizes[pool]}" for pool in self._tails)
        # Rank 0 of a split model has only its own heads.
        whole = spec.paged and model.backend.ranks.count == 1
        largest = max(self.sizes[Pool.FULL], self.sizes[Pool.WINDOW])
        self.movable = whole and largest <= _MAX_BLOCK_BYTES

    def tail_bytes(self, blocks: int) -> int:
        """The bytes to send in order to advance a standby's tail by `blocks`."""
        return sum(min(blocks, n) * self.sizes[pool] for pool, (_, n) in self._tails.items())

    def usable(self, reply: StandByResponse) -> int:
        """How many blocks a resume at that standby would not have to compute."""
        return reply.resumable_blocks if self._tails else reply.held_blocks

    def export(self, sequence: Sequence, first: int, room: int, tail_from: int | None) -> Export:
        """About `room` bytes: full blocks from `first` on, then the tail from `tail_from` on."""
        manager, count = self._manager, sequence.computed // BLOCK_TOKENS
        found = sequence.blocks[:count]
        if not sequence.blocks:  # it is paused or preempted, and left its blocks in the cache
            full_blocks = range(len(sequence.token_ids) // BLOCK_TOKENS)
            count, found = manager.find_digests(map(sequence.digest, full_blocks))
        export = Export([sequence.digest(index) for index in range(count)])
        if manager.has_full_layers:
            end = min(count, first + max(0, room) // self.sizes[Pool.FULL])
            export.copies[Pool.FULL] = {
                index: self._cache.export_block(found[index]) for index in range(first, end)
            }
            if end < count:  # a tail is of no use without all full blocks before it
                return export
        if tail_from is not None and export.size < room:
            self._export_tail(export, tail_from, room - export.size)
        return export

    def keep(self, digests: list[bytes], copies: Copies, share: float) -> StandByResponse:
        manager, now = self._manager, time.monotonic()
        reply = StandByResponse(held_blocks=len(digests))
        if manager.has_full_layers:
            pool = manager.pool
            most = int(share * pool.size)
            if copies[Pool.FULL]:
                pool.renew(pool.find(digests), now)  # or the new copies could evict the head
            self._import(Pool.FULL, pool, digests, copies[Pool.FULL], most, now)
            pool.renew(held := pool.find(digests), now)
            reply.held_blocks, reply.full = len(held), not _has_room(pool, most, now)
        for kind in self._tails:
            reply.full |= not self._keep_tail(kind, digests, reply.held_blocks, copies[kind], share)
        if self._tails:
            reply.resumable_blocks = manager.resumable(digests[: reply.held_blocks])
        return reply

    def _export_tail(self, export: Export, first: int, room: int) -> None:
        end = self._manager.resumable(export.digests)
        for kind, (pool, length) in self._tails.items():
            for index in range(max(end - length, first), end):
                if room <= 0 and kind is Pool.WINDOW:
                    return
                (block,) = pool.find([export.digests[index]])
                export.copies[kind][index] = self._cache.export_block(block, kind)
                room -= self.sizes[kind]
        export.resumable = end

    def _keep_tail(
        self, kind: Pool, digests: list[bytes], held: int, new: Mapping[int, bytes], share: float
    ) -> bool:
        """The latest blocks replace the context's earlier ones. Returns whether a tail fits."""
        (pool, length), now = self._tails[kind], time.monotonic()
        most = int(share * pool.size)
        kept = max(1, min(most, length + _SPARE_WINDOW_BLOCKS * (kind is Pool.WINDOW)))
        own = sorted({*new, *(index for index in range(held) if digests[index] in pool)})

        def blocks_at(indexes: Iterable[int]) -> list[int]:
            return [block for index in indexes for block in pool.find([digests[index]])]

        pool.expire(blocks_at(own[:-kept]))
        pool.renew(blocks_at(own[-kept:]), now)
        self._import(kind, pool, digests, new, most, now)
        return len(blocks_at(own)) >= length or _has_room(pool, most, now)

    def _import(
        self,
        kind: Pool,
        pool: BlockPool,
        digests: list[bytes],
        new: Mapping[int, bytes],
        most: int,
        now: float,
    ) -> None:
        for index, data in new.items():
            if digests[index] not in pool and _has_room(pool, most, now):
                fill = partial(self._cache.import_block, data=data, pool=kind)
                pool.add_copy(digests[index], most, now, fill)


def _has_room(pool: BlockPool, most: int, now: float) -> bool:
    return pool.has_room_for_a_copy(most, stale_before=now - FORGET_SECONDS)

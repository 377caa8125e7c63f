"""A sequence's place in all of the cache's pools: found, taken, grown and released together."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from tokenloom_worker.batch import BLOCK_TOKENS, Chunk, blocks_for
from tokenloom_worker.engine.cache.block_pool import BlockPool
from tokenloom_worker.engine.cache.states import States
from tokenloom_worker.engine.cache.windows import Windows
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.kv_cache import CacheSpec, Pool


class Hit(NamedTuple):
    blocks: int  # how many blocks the sequence can skip
    matched: list[int]  # in the full pool. More than `blocks`, if a window or state is evicted


class Shortage(NamedTuple):
    """A pool that may have too few free blocks for a waiting sequence."""

    pool: BlockPool
    needed: int
    cached: set[int]
    held_by: Callable[[Sequence], list[int]]

    def might_end(self, without: list[Sequence]) -> bool:
        """A quick, optimistic check: it counts shared blocks as freed too."""
        freed = sum(len(self.held_by(other)) for other in without)
        return self.needed - len(self.cached) <= self.pool.free + freed

    def would_end(self, without: list[Sequence]) -> bool:
        if not self.might_end(without):
            return False
        kept = self.pool.held_without(map(self.held_by, without))
        return len(kept - self.cached) + self.needed <= self.pool.size


class CacheManager:
    """Every running sequence has blocks of the full pool, even if no layer keeps anything there."""

    def __init__(
        self,
        blocks: int,
        *,
        windows: Windows | None = None,
        states: States | None = None,
        has_full_layers: bool = True,
        shares_prefixes: bool = True,
        long_after: int | None = None,
    ) -> None:
        self.pool = BlockPool(blocks)
        self.windows = windows
        self.states = states
        self.has_full_layers = has_full_layers
        self.shares_prefixes = shares_prefixes
        self.long_after = long_after
        self.other_pools = [part.pool for part in (windows, states) if part]

    @classmethod
    def of(cls, spec: CacheSpec, blocks: int, window_blocks: int, slots: int) -> "CacheManager":
        """For a cache that `allocate_cache` has given these sizes."""
        return cls(
            blocks,
            windows=Windows(window_blocks, spec.window) if spec.window else None,
            states=States(slots) if spec.state_values else None,
            has_full_layers=spec.bytes_in(Pool.FULL) > 0,
            shares_prefixes=spec.paged,
            long_after=spec.long_after,
        )

    @property
    def used(self) -> int:
        """How full the fullest pool is, counted in the full pool's blocks."""
        if not self.other_pools:
            return self.pool.used
        return max(self._scaled(pool.used, pool) for pool in (self.pool, *self.other_pools))

    def weight(self, sequence: Sequence) -> int:
        """What the sequence needs of the pool that it strains most, counted as `used` is."""
        weight = _blocks_of(sequence)
        if self.windows:
            weight = max(weight, self._scaled(self.windows.needed_by(sequence), self.windows.pool))
        return max(weight, self._scaled(1, self.states.pool)) if self.states else weight

    def needs_over_half(self, sequence: Sequence, running: Collection[Sequence] = ()) -> bool:
        """Of the full or the window pool. State slots come with a place in the batch."""
        if windows := self.windows:
            needed = sum(map(windows.needed_by, [sequence, *running]))
            if 2 * needed > windows.pool.size:
                return True
        return 2 * (_blocks_of(sequence) + sum(len(s.blocks) for s in running)) > self.pool.size

    def find(self, sequence: Sequence) -> Hit:
        return self.find_digests(map(sequence.digest, range(sequence.skippable // BLOCK_TOKENS)))

    def find_digests(self, digests: Iterable[bytes]) -> Hit:
        """The longest prefix whose full blocks, last window and state are all cached."""
        if not self.has_full_layers:
            return Hit(self.resumable(digests), [])
        matched = self.pool.find(digests)
        if not self.other_pools:
            return Hit(len(matched), matched)
        return Hit(self.resumable(map(self.pool.digest_of, matched)), matched)

    def resumable(self, digests: Iterable[bytes]) -> int:
        """The most of these blocks at whose end the last window and the state are cached."""
        windows, states = self.windows, self.states
        longest = gap = 0  # `gap` counts up to the last window block that is missing
        for count, digest in enumerate(digests, 1):
            if windows and digest not in windows.pool:
                gap = count
            has_window = not windows or gap <= windows.first(count)
            if has_window and (not states or digest in states.pool):
                longest = count
        return longest

    def shortages(self, sequence: Sequence) -> list[Shortage]:
        needed, windows, shortages = _blocks_of(sequence), self.windows, []
        lacks_windows = windows and windows.needed_by(sequence) > windows.pool.free
        if needed <= self.pool.free and not lacks_windows:
            return []
        hit, matched = self.find(sequence)
        if needed > self.pool.free:
            shortages.append(Shortage(self.pool, needed, set(matched[:hit]), attrgetter("blocks")))
        if windows and lacks_windows:
            needed, cached = windows.needed_by(sequence), set(windows.cached(sequence, hit))
            shortages.append(Shortage(windows.pool, needed, cached, windows.held_by))
        return shortages

    def take(self, sequence: Sequence) -> bool:
        """Gives a waiting sequence all that it needs to run, or else nothing."""
        hit, matched = self.find(sequence)
        cached = matched[:hit]
        new = _blocks_of(sequence) - len(cached)
        if windows := self.windows:
            has_room = self.pool.has_room(new, cached)
            if not (has_room and windows.take(sequence, hit, windows.cached(sequence, hit))):
                return False
        if not (blocks := self.pool.take(new, cached)):
            return False
        sequence.blocks, sequence.computed = blocks, hit * BLOCK_TOKENS
        if self.states:
            self.states.take(sequence, hit)
            if len(matched) > hit + 1:  # two prompts diverge here, so a third may too
                self.states.mark(sequence, len(matched))
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Returns whether a running sequence now has blocks for its next token."""
        while len(sequence.blocks) * BLOCK_TOKENS < len(sequence.token_ids):
            if not (blocks := self.pool.take(1)):
                return False
            sequence.blocks += blocks
        return not self.windows or self.windows.grow(sequence)

    def extend(self, sequence: Sequence, end: int) -> int:
        """Takes free blocks for the tokens before `end`. Returns the end that they reach."""
        if (missing := blocks_for(end) - len(sequence.blocks)) > 0:
            sequence.blocks += self.pool.take(missing) or []
        end = min(end, len(sequence.blocks) * BLOCK_TOKENS)
        return self.windows.extend(sequence, end) if self.windows else end

    def place(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """Tells a chunk, which is certain to run, its places in the other pools."""
        return replace(
            chunk,
            window_blocks=sequence.window_blocks if self.windows else None,
            slots=self.states.plan(sequence, chunk) if self.states else chunk.slots,
        )

    def record(self, sequence: Sequence, computed: int) -> None:
        first_open_block = sequence.computed // BLOCK_TOKENS
        sequence.computed += computed
        filled = range(first_open_block, sequence.computed // BLOCK_TOKENS)
        if filled and self.shares_prefixes and self.has_full_layers:
            # If a window or a state was evicted, blocks that are still cached were recomputed.
            publish = self.pool.take_over if self.other_pools else self.pool.publish
            for index in filled:
                publish(sequence.blocks[index], sequence.digest(index))
        if self.windows:
            self.windows.slide(sequence, filled)
        if self.states:
            self.states.record(sequence)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        if self.windows:
            self.windows.release(sequence)
        if self.states:
            self.states.release(sequence)
        sequence.last_cached = sequence.computed
        sequence.blocks, sequence.computed, sequence.state = [], 0, None

    def _scaled(self, blocks: int, pool: BlockPool) -> int:
        return -(-blocks * self.pool.size // pool.size)


def _blocks_of(sequence: Sequence) -> int:
    return blocks_for(len(sequence.token_ids))

"""Which blocks of the KV cache are in use, and what the idle blocks still hold."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain


class BlockPool:
    """Reference-counted blocks. A published block keeps its content until its space is needed."""

    def __init__(self, size: int, most_spent: int = 0) -> None:
        self.size = size
        self._most_spent = most_spent
        self._references: dict[int, int] = {}
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        # Free blocks are taken in this order: blank, never used, cached. A blank block goes before
        # a block that was never used, so that as few pages of memory as possible are touched.
        self._blank: list[int] = []
        self._first_untouched = 0
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        # Cached blocks that are unlikely to be wanted. Beyond `most_spent`, they count as blank.
        self._spent: OrderedDict[int, None] = OrderedDict()
        # The cached blocks that another worker computed, with the time at which each was renewed.
        self._copies: OrderedDict[int, float] = OrderedDict()

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def free(self) -> int:
        return self.size - len(self._references)

    @property
    def copies(self) -> int:
        return len(self._copies)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._by_digest

    def digest_of(self, block: int) -> bytes:
        return self._digests[block]

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest cached run of `digests`. Does not take the blocks."""
        blocks = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            blocks.append(self._by_digest[digest])
        return blocks

    def held_without(self, holders: Iterable[Sequence[int]]) -> set[int]:
        """The blocks that would stay in use if each of these lists were released."""
        released = Counter(chain.from_iterable(holders))
        return {
            block for block, count in self._references.items() if count > released.get(block, 0)
        }

    def has_room(self, new: int, shared: Sequence[int] = ()) -> bool:
        revived = sum(block not in self._references for block in shared)
        return revived + new <= self.free

    def take(self, new: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Takes `shared`, from `find`, and `new` more blocks. Takes nothing if too few are free."""
        if not self.has_room(new, shared):
            return None
        for block in shared:
            self._cached.pop(block, None)
            self._spent.pop(block, None)
            self._copies.pop(block, None)
            self._references[block] = self._references.get(block, 0) + 1
        fresh = [self._next_free() for _ in range(new)]
        self._references.update(dict.fromkeys(fresh, 1))
        return [*shared, *fresh]

    def publish(self, block: int, digest: bytes) -> None:
        """Offers a full block for reuse, unless another block has the same content."""
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._digests[block] = digest

    def take_over(self, block: int, digest: bytes) -> None:
        """Publishes `block`, and frees any idle duplicate, which would be evicted sooner."""
        self.discard(digest)
        self.publish(block, digest)

    def release(self, blocks: Sequence[int], spent: bool = False) -> None:
        # The tail is evicted first, since a block is of no use without the blocks before it.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                del self._references[block]
                if block in self._digests:
                    self._cached[block] = None
                    if spent:
                        self._spent[block] = None
                else:
                    self._blank.append(block)

    def discard(self, digest: bytes) -> None:
        """Makes the block with this content blank, unless it is in use."""
        if (block := self._by_digest.get(digest, -1)) in self._cached:
            self._blank.append(self._evict(block))

    def renew(self, blocks: Sequence[int], now: float) -> None:
        """Makes these blocks, from `find`, the last to be evicted. The head outlasts the tail."""
        for block in reversed(blocks):
            if block in self._cached:
                self._cached.move_to_end(block)
            if block in self._copies:
                self._copies[block] = now
                self._copies.move_to_end(block)

    def expire(self, blocks: Sequence[int]) -> None:
        """Makes the copies among these blocks stale, and the first to be evicted, in this order."""
        for block in reversed(blocks):
            if block in self._copies:
                self._copies[block] = -math.inf
                self._copies.move_to_end(block, last=False)
                self._cached.move_to_end(block, last=False)

    def has_room_for_a_copy(self, most: int, stale_before: float) -> bool:
        """Copies replace only stale copies, or two contexts would evict each other for ever."""
        if len(self._copies) >= most:
            return most > 0 and next(iter(self._copies.values())) < stale_before
        if self._blank or self._first_untouched < self.size:
            return True
        if not self._cached:
            return False
        oldest = next(iter(self._cached))
        return oldest not in self._copies or self._copies[oldest] < stale_before

    def add_copy(self, digest: bytes, most: int, now: float, fill: Callable[[int], None]) -> None:
        """Caches a block that `fill` writes. There must be room for it."""
        at_most = len(self._copies) >= most
        block = self._evict(next(iter(self._copies))) if at_most else self._next_free()
        self._blank.append(block)  # where it stays if `fill` fails
        fill(block)
        self.publish(self._blank.pop(), digest)
        self._cached[block], self._copies[block] = None, now

    def _next_free(self) -> int:
        if self._blank:
            return self._blank.pop()
        if len(self._spent) > self._most_spent:
            return self._evict(next(iter(self._spent)))
        if self._first_untouched < self.size:
            self._first_untouched += 1
            return self._first_untouched - 1
        return self._evict(next(iter(self._cached)))

    def _evict(self, block: int) -> int:
        del self._cached[block], self._by_digest[self._digests.pop(block)]
        self._spent.pop(block, None)
        self._copies.pop(block, None)
        return block

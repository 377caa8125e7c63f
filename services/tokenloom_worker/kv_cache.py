"""What a network keeps for the tokens that it has read. Plain Python, for the scheduler's sake."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby
from typing import Protocol

# Tokens in one block of the KV cache. Attention sums in tiles of this size at absolute
# positions, so it is part of the numerics.
BLOCK_TOKENS = 16
# Raise this if `export_block` gives other bytes for the same spec and the same numerics.
BLOCK_LAYOUT_VERSION = 1
# A recurrent state's slot remembers this many drafted tokens.
MOST_STATE_DRAFT = 5


class Pool(Enum):
    """The parts of a cache. Each numbers its blocks from 0."""

    FULL = "full"  # for layers that attend to every token
    WINDOW = "window"  # for layers with a sliding window, so that they can free what has left it
    STATE = "state"  # a block is a slot: all recurrent layers' state at one position


@dataclass(frozen=True)
class LayerGroup:
    """Layers that keep the same kind of state."""

    layers: int
    token_values: int  # what one layer keeps for each token, in units of the spec's `value_bytes`
    window: int | None = None  # how many tokens a layer looks at, its own included
    # False for a state that the model itself keeps on the sequence, such as a recurrence's.
    # Blocks then hold nothing, but the scheduler counts them, which bounds the memory in use.
    paged: bool = True
    pool: Pool = Pool.FULL  # a network may also keep layers with a window in the full pool


@dataclass(frozen=True)
class CacheSpec:
    groups: tuple[LayerGroup, ...]
    dtype: str
    value_bytes: int
    state_values: int = 0  # float32, in one slot of Pool.STATE
    # A sequence with more tokens than this has other rotations at every position (LongRoPE), so
    # nothing that was computed for a shorter sequence holds for it.
    long_after: int | None = None

    def bytes_in(self, pool: Pool) -> int:
        """The size of one of the pool's blocks. 0 if no layer uses the pool."""
        if pool is Pool.STATE:
            return self.state_values * 4
        values = sum(g.layers * g.token_values for g in self.groups if g.pool is pool)
        return values * BLOCK_TOKENS * self.value_bytes

    @property
    def block_bytes(self) -> int:
        """For BLOCK_TOKENS tokens in all layers that attend."""
        return self.bytes_in(Pool.FULL) + self.bytes_in(Pool.WINDOW)

    @property
    def window(self) -> int | None:
        """The widest window among the layers of Pool.WINDOW."""
        return max((g.window or 0 for g in self.groups if g.pool is Pool.WINDOW), default=None)

    @property
    def paged(self) -> bool:
        """Whether blocks hold the whole state, so that sequences can share a prefix's blocks."""
        return all(group.paged for group in self.groups)


def groups_by_window(windows: Sequence[int | None], token_values: int) -> tuple[LayerGroup, ...]:
    """`windows` has an entry for each layer."""
    runs = groupby(sorted(windows, key=lambda window: window or 0))
    return tuple(LayerGroup(len(list(run)), token_values, window) for window, run in runs)


class KvCache(Protocol):
    """A rank has only its own heads."""

    @property
    def spec(self) -> CacheSpec: ...

    def export_block(self, block: int, pool: Pool = Pool.FULL) -> bytes:
        """In the cache's own layout: `spec.bytes_in(pool)` bytes, or none if it is not paged."""

    def import_block(self, block: int, data: bytes, pool: Pool = Pool.FULL) -> None:
        """Takes what a cache of the same model, backend and spec has exported."""

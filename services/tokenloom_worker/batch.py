"""What the scheduler hands to a network for one step, and what a network is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

# Tokens in one block of the KV cache. Attention sums in tiles of this size at absolute
# positions, so it is part of the numerics.
BLOCK_TOKENS = 16

Floats: TypeAlias = Any  # a float32 NumPy array; the scheduler must not import NumPy


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class History(Protocol):
    """A whole sequence, for networks that cannot use the paged cache."""

    prompt_tokens: int
    state: Any  # the network's own. It is dropped when the sequence gives up its blocks.

    @property
    def token_ids(self) -> Sequence[int]: ...


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. Those before `start` are already in the cache."""

    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]  # the cache block of each BLOCK_TOKENS positions, from position 0
    wants_logits: bool  # for its last token
    wants_states: bool = False  # for all of its tokens
    sequence: History | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


def state_rows(chunks: Sequence[Chunk]) -> list[int]:
    """Of a step's tokens laid end to end, those whose states are wanted."""
    wanted = (chunk.wants_states for chunk in chunks for _ in chunk.token_ids)
    return [row for row, wants in enumerate(wanted) if wants]


class Network(Protocol):
    @property
    def block_bytes(self) -> int: ...

    def allocate_cache(self, blocks: int) -> None: ...

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """Runs one step. Returns [chunks that want logits, vocabulary], valid until the next."""

    def final_states(self) -> Floats:
        """The last step's output before the head: [tokens of chunks that want states, width]."""

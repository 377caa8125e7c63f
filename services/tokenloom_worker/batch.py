"""What the scheduler hands to a model for one step."""

from collections.abc import Sequence
from dataclasses import dataclass

# Tokens in one block of the KV cache. Attention sums in tiles of this size at absolute
# positions, so it is part of the numerics.
BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. Those before `start` are already in the cache."""

    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]  # the cache block of each BLOCK_TOKENS positions, from position 0
    wants_logits: bool  # for its last token

"""The blocks of layers with a sliding window. A sequence lets go of those that it has passed."""

from collections.abc import Sequence as Blocks

from tokenloom_worker.batch import BLOCK_TOKENS, blocks_for
from tokenloom_worker.engine.cache.block_pool import BlockPool
from tokenloom_worker.engine.sequence import Sequence

# The blocks that answers have passed are seldom wanted again. At most this many stay cached, so
# that a long answer neither evicts prompts nor touches new memory.
_MAX_SPENT = 64


class Windows:
    """Between steps, a sequence holds the block of its next token, and `reach` blocks before it.

    It can therefore resume from the start of that block. Early in a prompt it holds as many blocks
    in advance, so that admitting it reserves all that it needs.
    """

    def __init__(self, blocks: int, window: int) -> None:
        self.pool = BlockPool(blocks, most_spent=min(_MAX_SPENT, blocks // 8))
        self.reach = blocks_for(window - 1)

    def first(self, block_index: int) -> int:
        """The earliest block that a token of this block can see."""
        return max(0, block_index - self.reach)

    def needed_by(self, sequence: Sequence) -> int:
        return min(blocks_for(len(sequence.token_ids)), self.reach + 1)

    def held_by(self, sequence: Sequence) -> list[int]:
        return sequence.window_blocks[self.first(sequence.computed // BLOCK_TOKENS) :]

    def cached(self, sequence: Sequence, hit: int) -> list[int]:
        """The blocks with which the sequence can go on after `hit` blocks."""
        return self.pool.find(map(sequence.digest, range(self.first(hit), hit)))

    def take(self, sequence: Sequence, hit: int, cached: Blocks[int]) -> bool:
        if blocks := self.pool.take(self.needed_by(sequence) - len(cached), cached):
            sequence.window_blocks = [0] * self.first(hit) + blocks
        return bool(blocks)

    def grow(self, sequence: Sequence) -> bool:
        """Returns whether the sequence now has all that it needs."""
        end = self._end(sequence) * BLOCK_TOKENS
        return self.extend(sequence, end) == end

    def extend(self, sequence: Sequence, end: int) -> int:
        """Takes blocks for the tokens before `end`, while any are free. Returns the end reached."""
        missing = blocks_for(end) - len(sequence.window_blocks)
        if missing > 0:
            sequence.window_blocks += self.pool.take(min(missing, self.pool.free)) or []
        return min(end, len(sequence.window_blocks) * BLOCK_TOKENS)

    def slide(self, sequence: Sequence, filled: range) -> None:
        """Publishes the blocks that a chunk `filled`, and releases those now out of the window."""
        blocks = sequence.window_blocks
        for index in filled:
            self.pool.take_over(blocks[index], sequence.digest(index))
        for index in range(self.first(filled.start), self.first(filled.stop)):
            in_answer = index * BLOCK_TOKENS >= sequence.prompt_tokens
            self.pool.release([blocks[index]], spent=in_answer)
            blocks[index] = 0

    def trim(self, sequence: Sequence) -> None:
        """Gives back what was taken for a draft that proved wrong."""
        end = self._end(sequence)
        self.pool.release(sequence.window_blocks[end:])
        del sequence.window_blocks[end:]

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.held_by(sequence))
        sequence.window_blocks = []

    def _end(self, sequence: Sequence) -> int:
        most = self.first(sequence.computed // BLOCK_TOKENS) + self.reach + 1
        return min(blocks_for(len(sequence.token_ids)), most)

"""The slots of recurrent layers: a working slot for each running sequence, and saved states.

A recurrence cannot go back, so a sequence can only start from a position whose state was saved.
States are saved at the ends of blocks, and are named by the digests of those blocks.
"""

from dataclasses import dataclass, field

from tokenloom_worker.batch import BLOCK_TOKENS, Chunk, StateSlots
from tokenloom_worker.engine.cache.block_pool import BlockPool
from tokenloom_worker.engine.sequence import Sequence

# A running sequence may pin two slots: its own, and the saved state from which it starts.
SLOTS_PER_SEQUENCE = 2
# A chat's next turn often differs in the last few tokens of this prompt, which open the answer.
_OPENING_TOKENS = 8
# Saves along a long prompt, for a later prompt that shares only a part of it.
_MAX_WAYPOINTS, _LEAST_WAYPOINT_BLOCKS = 4, 64


@dataclass(slots=True)
class _Holding:
    working: int
    source: int  # a saved state until the first chunk has run, and then `working`
    position: int  # of the state in `source`, in tokens
    marks: set[int]  # after this many blocks, the state is saved for other sequences
    saving: dict[int, bytes] = field(default_factory=dict)  # by slot, until their chunk has run


class States:
    """Besides its marks, each sequence has one rolling save, at the last block that it filled."""

    def __init__(self, slots: int) -> None:
        self.pool = BlockPool(slots)
        self._holdings: dict[Sequence, _Holding] = {}

    def take(self, sequence: Sequence, hit: int) -> None:
        """The sequence starts after `hit` blocks. There is always room, by SLOTS_PER_SEQUENCE."""
        slots = self.pool.take(1, self.pool.find([sequence.digest(hit - 1)] if hit else []))
        assert slots
        holding = _Holding(slots[-1], slots[0], hit * BLOCK_TOKENS, _marks_of(sequence))
        self._holdings[sequence] = holding

    def mark(self, sequence: Sequence, blocks: int) -> None:
        """Makes a running sequence save its state after `blocks`, where prompts diverge."""
        self._holdings[sequence].marks.add(blocks)

    def plan(self, sequence: Sequence, chunk: Chunk) -> StateSlots:
        """The chunk must then be recorded, or else the sequence released: its slot has moved on."""
        holding = self._holdings[sequence]
        # This reaches back before the chunk, if a block was filled by the last chunk's draft.
        first, holding.position = holding.position // BLOCK_TOKENS + 1, chunk.end - chunk.drafted
        last, saves = holding.position // BLOCK_TOKENS, []
        ends_an_embedding = chunk.wants_states and chunk.end == len(sequence.token_ids)
        if first <= last and not ends_an_embedding:
            if sequence.rolling_save:
                self.pool.discard(sequence.rolling_save)
                sequence.rolling_save = None
            for blocks in sorted({last, *(m for m in holding.marks if first <= m < last)}):
                digest = sequence.digest(blocks - 1)
                if digest not in self.pool and (taken := self.pool.take(1)):
                    holding.saving[taken[0]] = digest
                    saves.append((blocks * BLOCK_TOKENS, taken[0]))
                    sequence.rolling_save = None if blocks in holding.marks else digest
        return StateSlots(holding.source, holding.working, saves)

    def record(self, sequence: Sequence) -> None:
        holding = self._holdings[sequence]
        for slot, digest in holding.saving.items():
            self.pool.publish(slot, digest)
        self._unpin(holding)

    def release(self, sequence: Sequence) -> None:
        holding = self._holdings.pop(sequence)
        self._unpin(holding)
        self.pool.release([holding.working])

    def _unpin(self, holding: _Holding) -> None:
        if holding.source != holding.working:
            self.pool.release([holding.source])
            holding.source = holding.working
        for slot in holding.saving:  # one by one, so that the latest is evicted last
            self.pool.release([slot])
        holding.saving.clear()


def _marks_of(sequence: Sequence) -> set[int]:
    if sequence.state_sum is not None:  # no other embedding could start from its states
        return set()
    last = (sequence.prompt_tokens - 1) // BLOCK_TOKENS  # the last token is always computed
    before_opening = (sequence.prompt_tokens - _OPENING_TOKENS) // BLOCK_TOKENS
    stride = max(_LEAST_WAYPOINT_BLOCKS, last // _MAX_WAYPOINTS)
    return {last, before_opening, *range(stride, last - stride // 2, stride)}

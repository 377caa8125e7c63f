"""Decides which tokens each step computes. It touches no tensors and reads no clock.

Only running sequences hold blocks. One that is preempted or paused gives them up and finds them
again through the prefix cache, unless they were needed meanwhile.
"""

import bisect
import itertools
from dataclasses import replace
from operator import attrgetter

from tokenloom_worker.batch import BLOCK_TOKENS, PENDING, Chunk, blocks_for
from tokenloom_worker.engine.block_pool import BlockPool
from tokenloom_worker.engine.drafts import Drafter
from tokenloom_worker.engine.pace import Pace
from tokenloom_worker.engine.sequence import Plan, Sequence

_by_rank = attrgetter("rank")
_LEAST_CHUNK = 8  # however late the step runs, a prompt makes progress


class Scheduler:
    """Every sequence must fit the pool alone. The first in rank then always makes progress."""

    def __init__(
        self,
        pool: BlockPool,
        pace: Pace,
        max_running: int,
        step_tokens: int,
        shares_prefixes: bool = True,
        draft_tokens: int = 0,
        plans_ahead: bool = False,
    ) -> None:
        assert step_tokens > max_running  # or decoding could starve a prompt
        self.pool = pool
        self.pace = pace
        self._draft_tokens = draft_tokens
        self._plans_ahead = plans_ahead
        self._in_flight_ends: dict[Sequence, int] = {}  # while a step is planned
        self._shares_prefixes = shares_prefixes
        self._max_running = max_running
        self._step_tokens = step_tokens
        self._arrivals = itertools.count()
        self.running: list[Sequence] = []  # by rank
        self.waiting: list[Sequence] = []  # by rank
        self.paused: set[Sequence] = set()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> int:
        """Queues a sequence. Returns how many of its tokens the cache holds now."""
        # One that another worker began has a reader in mid-answer, so it goes before new ones.
        sequence.rank = (sequence.priority, sequence.generated == 0, next(self._arrivals))
        self._queue(sequence)
        return len(self._cached_blocks(sequence)) * BLOCK_TOKENS

    def remove(self, sequence: Sequence) -> bool:
        """Returns whether it was still here."""
        if sequence.blocks:
            self.running.remove(sequence)
            self._in_flight_ends.pop(sequence, None)
            self.pool.release(sequence.blocks)
            sequence.blocks, sequence.computed, sequence.state = [], 0, None
        elif sequence in self.paused:
            self.paused.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            return False
        return True

    def refresh(self, sequence: Sequence) -> None:
        """Pauses or wakes a sequence whose credit or hold has changed."""
        misplaced = sequence.may_run == (sequence in self.paused)
        if misplaced and self.remove(sequence):
            self._queue(sequence)

    def schedule(self, in_flight: Plan | None = None) -> Plan:
        """The next step. `in_flight` is one that has been launched and not recorded.

        A plan made then assumes that no answer ends. If one does, its chunk is wasted.
        """
        if in_flight and (not self._plans_ahead or any(chunk.drafted for _, chunk in in_flight)):
            return []
        self._in_flight_ends = {
            s: chunk.end for s, chunk in in_flight or () if s.still_wants(chunk)
        }
        self._grow_running()
        self._admit_waiting()
        # Decoding goes first, so that a long prompt slows running streams and never stops them.
        plan = [(s, self._next_chunk(s, 1)) for s in self.running if self._left(s) == 1]
        reading = [sequence for sequence in self.running if self._left(sequence) > 1]
        if reading and not (plan and self.pace.needs_a_decode_step):
            return plan + self._read_prompts(reading, [chunk for _, chunk in plan])
        if most := min(self._draft_tokens, self._step_tokens // max(1, len(plan)) - 1):
            return [(sequence, self._add_draft(sequence, chunk, most)) for sequence, chunk in plan]
        return plan

    def record(self, sequence: Sequence, computed: int, token_id: int | None) -> None:
        """Notes a chunk that has run, and the token sampled after it if there was one."""
        first_open_block = sequence.computed // BLOCK_TOKENS
        sequence.computed += computed
        if self._shares_prefixes:
            for index in range(first_open_block, sequence.computed // BLOCK_TOKENS):
                self.pool.publish(sequence.blocks[index], sequence.digest(index))
        if token_id is None:
            return
        sequence.token_ids.append(token_id)
        sequence.credit -= 1
        if token_id in sequence.rules.ending_ids or sequence.generated >= sequence.rules.max_tokens:
            self.remove(sequence)
        else:
            self.refresh(sequence)

    def _start(self, sequence: Sequence) -> int:
        return self._in_flight_ends.get(sequence, sequence.computed)

    def _left(self, sequence: Sequence) -> int:
        """How many of its tokens can be planned now, a pending one included."""
        if sequence in self._in_flight_ends and sequence.unscored:
            return 0  # its next chunk depends on what this one scores
        if known := len(sequence.token_ids) - self._start(sequence):
            return known
        # It waits a step rather than preempt anyone for a token that may be the last.
        has_room = len(sequence.blocks) >= blocks_for(len(sequence.token_ids) + 1)
        return int(_tokens_to_come(sequence) > 1 and has_room)

    def _next_chunk(self, sequence: Sequence, count: int) -> Chunk:
        start = self._start(sequence)
        end = start + count
        return Chunk(
            sequence.token_ids[start:end] or [PENDING],
            start,
            sequence.blocks,
            wants_logits=end >= len(sequence.token_ids) and sequence.rules.max_tokens > 0,
            wants_states=sequence.state_sum is not None,
            sequence=sequence,
            wants_all_logits=bool(sequence.unscored) and end >= sequence.unscored.start,
        )

    def _read_prompts(self, reading: list[Sequence], decoding: list[Chunk]) -> Plan:
        plan: Plan = []
        tokens, work = self._step_tokens - len(decoding), self.pace.prompt_work(decoding)
        for sequence in reading:
            affordable = work / self.pace.weight(self._start(sequence))
            affordable = max(affordable, 0 if plan else _LEAST_CHUNK)
            if count := int(min(self._left(sequence), tokens, affordable)):
                plan.append((sequence, chunk := self._next_chunk(sequence, count)))
                tokens, work = tokens - count, work - self.pace.work(chunk)
        return plan

    def _add_draft(self, sequence: Sequence, chunk: Chunk, most: int) -> Chunk:
        pending = chunk.end - len(sequence.token_ids)
        # The step yields one token more than it is given right guesses.
        most = min(most, _tokens_to_come(sequence) - pending - 1)
        # A device samples all rows at once, and a guide knows only its next token's mask.
        if most <= 0 or sequence.unscored or (sequence.guide and self._plans_ahead):
            return chunk
        sequence.drafter = sequence.drafter or Drafter(sequence.token_ids)
        least_chance = self.pace.least_chance(chunk.end)
        draft = sequence.drafter.draft(sequence.token_ids, pending + most, least_chance)[pending:]
        if (missing := blocks_for(chunk.end + len(draft)) - len(sequence.blocks)) > 0:
            sequence.blocks += self.pool.take(missing) or []
        if not (draft := draft[: len(sequence.blocks) * BLOCK_TOKENS - chunk.end]):
            return chunk
        token_ids = [*chunk.token_ids, *draft]
        return replace(chunk, token_ids=token_ids, blocks=sequence.blocks, drafted=len(draft))

    def _grow_running(self) -> None:
        for sequence in list(self.running):
            while sequence.blocks and len(sequence.blocks) < blocks_for(len(sequence.token_ids)):
                if blocks := self.pool.take(1):
                    sequence.blocks += blocks
                else:
                    self._preempt_last()
            full = len(sequence.blocks) * BLOCK_TOKENS == self._in_flight_ends.get(sequence)
            if full and _tokens_to_come(sequence) > 1:  # its pending token starts a block
                sequence.blocks += self.pool.take(1) or []

    def _admit_waiting(self) -> None:
        while self.waiting:
            sequence = self.waiting[0]
            # Admitting no earlier than it can run lets it reuse what those ahead are computing.
            ahead = [other for other in self.running if other.priority <= sequence.priority]
            if sum(map(self._left, ahead)) >= self._step_tokens:
                return
            if self._shares_prefixes and self._next_block_is_coming(sequence, ahead):
                return
            if len(self.running) < self._max_running and self._take_blocks(sequence):
                bisect.insort(self.running, self.waiting.pop(0), key=_by_rank)
            elif self.running and self.running[-1].priority > sequence.priority:
                self._preempt_last()
            else:
                return

    def _next_block_is_coming(self, sequence: Sequence, ahead: list[Sequence]) -> bool:
        """Whether one of `ahead` is about to compute it, as for the n choices of one prompt."""
        if not (reading := [other for other in ahead if other.uncomputed > 1]):
            return False
        index = len(self._cached_blocks(sequence))
        end = (index + 1) * BLOCK_TOKENS
        return end <= sequence.skippable and any(
            other.computed < end <= len(other.token_ids)
            and other.digest(index) == sequence.digest(index)
            for other in reading
        )

    def _take_blocks(self, sequence: Sequence) -> bool:
        cached = self._cached_blocks(sequence)
        blocks = self.pool.take(blocks_for(len(sequence.token_ids)) - len(cached), cached)
        if blocks:
            sequence.blocks, sequence.computed = blocks, len(cached) * BLOCK_TOKENS
        return bool(blocks)

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        return self.pool.find(map(sequence.digest, range(sequence.skippable // BLOCK_TOKENS)))

    def _preempt_last(self) -> None:
        victim = self.running[-1]
        self.remove(victim)
        self._queue(victim)

    def _queue(self, sequence: Sequence) -> None:
        if sequence.may_run:
            bisect.insort(self.waiting, sequence, key=_by_rank)
        else:
            self.paused.add(sequence)


def _tokens_to_come(sequence: Sequence) -> int:
    return min(sequence.credit, sequence.rules.max_tokens - sequence.generated)

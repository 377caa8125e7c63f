"""Decides which tokens each step computes. Touches no tensors and reads no clock."""

from collections.abc import Collection
from dataclasses import replace
from itertools import starmap

from tokenloom_worker.batch import BLOCK_TOKENS, PENDING, Chunk, blocks_for
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.cache.states import SLOTS_PER_SEQUENCE
from tokenloom_worker.engine.drafts import Drafter
from tokenloom_worker.engine.ending import Ending, ending_at
from tokenloom_worker.engine.sequence import Plan, Sequence
from tokenloom_worker.engine.shares.decoding import DecodeShares
from tokenloom_worker.engine.shares.slots import Slots
from tokenloom_worker.engine.step_cost import StepCostModel
from tokenloom_worker.fairness import FairQueue, Work
from tokenloom_worker.kv_cache import MOST_STATE_DRAFT
from tokenloom_worker.prompt_images import PlacedImage

_LEAST_CHUNK = 8  # however late the step runs, a prompt makes progress
# The highest average weight of a step's prompt tokens. This bounds a newcomer's wait.
_MAX_PROMPT_WEIGHT = 3
# Prompts are compared by this much of their work, so long prompts advance side by side.
_SLICE_WORK = 256


class Scheduler:
    """Every sequence must fit the cache alone. Some sequence then always makes progress."""

    def __init__(
        self,
        cache: CacheManager,
        cost_model: StepCostModel,
        max_running: int,
        step_tokens: int,
        draft_tokens: int = 0,
        plans_ahead: bool = False,
    ) -> None:
        assert step_tokens > max_running  # or decoding could starve a prompt
        assert not (plans_ahead and cache.other_pools)  # these move on only as steps are recorded
        if cache.states:
            assert cache.states.pool.size >= SLOTS_PER_SEQUENCE * max_running
            draft_tokens = min(draft_tokens, MOST_STATE_DRAFT)
        self.cache = cache
        self.cost_model = cost_model
        self._draft_tokens = draft_tokens
        self._plans_ahead = plans_ahead
        self._in_flight_ends: dict[Sequence, int] = {}  # where each in-flight chunk ends
        self._step_tokens = step_tokens
        self._slots = Slots(cache, max_running, step_tokens)
        self._decode_shares = DecodeShares(
            cost_model, most_work=max(2.5 * max_running, step_tokens / 2)
        )
        self._prefill_queue = FairQueue()
        self.running: Collection[Sequence] = self._slots.roster.running
        self.waiting: Collection[Sequence] = self._slots.roster.waiting
        self.paused: Collection[Sequence] = self._slots.paused
        # The sequences that the latest `schedule` paused, and the features that each needs.
        self.lacking: dict[Sequence, list[PlacedImage]] = {}

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> int:
        """Queues a sequence. Returns how many of its tokens the cache holds now."""
        if self._needs_long_rope(sequence):
            sequence.become_long()
        # A resumed sequence has a reader in mid-answer, so it goes before new sequences.
        self._slots.roster.line_up(sequence, resumed=sequence.generated > 0)
        self._slots.queue(sequence)
        sequence.last_cached = self.cache.find(sequence).blocks * BLOCK_TOKENS
        return sequence.last_cached

    def remove(self, sequence: Sequence) -> bool:
        """Returns whether the sequence was still here."""
        return self._slots.remove(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._slots.preempt(sequence)

    def refresh(self, sequence: Sequence) -> None:
        """Pauses or wakes a sequence whose `may_run` may have changed."""
        in_wrong_queue = sequence.may_run == (sequence in self.paused)
        if in_wrong_queue and self._slots.remove(sequence):
            self._slots.queue(sequence)

    def schedule(self, in_flight: Plan | None = None) -> Plan:
        """The next step. `in_flight` is a step that has been launched and not recorded.

        The plan assumes that no answer ends in flight. If one ends, its new chunk is wasted.
        """
        self.lacking = {}
        if in_flight and any(chunk.drafted for _, chunk in in_flight):
            return []  # the next position depends on how much of a draft was right
        self._grow_running(in_flight or [])
        self._slots.admit(step_in_flight=bool(in_flight))
        self._pause_for_images()
        self._in_flight_ends = {
            s: chunk.end for s, chunk in in_flight or () if s.still_wants(chunk)
        }
        # Decoding goes first, so that a long prompt slows running streams and never stops them.
        ready = [sequence for sequence in self.running if self._left(sequence) == 1]
        decoding = self._decode_shares.choose(ready, self._slots.roster.callers)
        plan = [(sequence, self._next_chunk(sequence, 1)) for sequence in decoding]
        reading = [sequence for sequence in self.running if self._left(sequence) > 1]
        if reading and not (plan and self.cost_model.needs_a_decode_step):
            plan += self._read_prompts(reading, [chunk for _, chunk in plan])
        elif most := min(self._draft_tokens, self._step_tokens // max(1, len(plan)) - 1):
            plan = self._with_drafts(plan, most)
        if self.cache.other_pools:
            return [(sequence, self.cache.place(sequence, chunk)) for sequence, chunk in plan]
        return plan

    def record(self, sequence: Sequence, computed: int, token_id: int | None) -> Ending | None:
        """Notes a chunk that has run, and any token that was sampled after the chunk.

        If the token ends the answer, removes the sequence and returns why.
        """
        self.cache.record(sequence, computed)
        if token_id is None:
            return None
        sequence.token_ids.append(token_id)
        sequence.credit -= 1
        if sequence.images:
            sequence.images.forget_features()
        if ending := ending_at(token_id, sequence.generated, sequence.params):
            self.remove(sequence)
        elif self.cache.long_after and self._needs_long_rope(sequence):
            self.remove(sequence)
            sequence.become_long()
            self._slots.queue(sequence)
        else:
            self.refresh(sequence)
        return ending

    def _pause_for_images(self) -> None:
        """Only once a sequence is in the batch is it known which images the cache has saved it."""
        missing = {s: s.images.missing(s.computed) for s in self.running if s.images}
        self.lacking = {sequence: images for sequence, images in missing.items() if images}
        for sequence in self.lacking:
            sequence.awaits_images = True
            self.refresh(sequence)

    def _needs_long_rope(self, sequence: Sequence) -> bool:
        limit = self.cache.long_after
        return limit is not None and not sequence.is_long and len(sequence.token_ids) > limit

    def _start(self, sequence: Sequence) -> int:
        return self._in_flight_ends.get(sequence, sequence.computed)

    def _left(self, sequence: Sequence) -> int:
        """How many of the sequence's tokens can be planned now, a pending token included."""
        if sequence in self._in_flight_ends and sequence.unscored:
            return 0  # the next chunk depends on what the chunk in flight scores
        if known := len(sequence.token_ids) - self._start(sequence):
            return known
        # A pending token may end the answer, so it is not worth a preemption. It waits a step.
        has_room = len(sequence.blocks) >= blocks_for(len(sequence.token_ids) + 1)
        return int(_tokens_to_come(sequence) > 1 and has_room)

    def _next_chunk(self, sequence: Sequence, count: int) -> Chunk:
        start = self._start(sequence)
        end = start + count
        return Chunk(
            sequence.token_ids[start:end] or [PENDING],
            start,
            sequence.blocks,
            wants_logits=end >= len(sequence.token_ids) and sequence.params.max_tokens > 0,
            wants_states=sequence.state_sum is not None,
            sequence=sequence,
            wants_all_logits=bool(sequence.unscored) and end >= sequence.unscored.start,
            is_long=sequence.is_long,
            adapter=sequence.adapter,
            images=sequence.images,
        )

    def _read_prompts(self, reading: list[Sequence], decoding: list[Chunk]) -> Plan:
        plan: Plan = []
        tokens = self._step_tokens - len(decoding)
        work = min(self.cost_model.prompt_work(decoding), _MAX_PROMPT_WEIGHT * self._step_tokens)
        for sequence in self._prefill_queue.order(map(self._next_slice, reading)):
            affordable = work / self.cost_model.weight(self._start(sequence))
            affordable = max(affordable, 0 if plan else _LEAST_CHUNK)
            if (count := int(min(self._left(sequence), tokens, affordable))) <= 0:
                continue
            if not (count := self._in_whole_runs(sequence, count, 0 if plan else tokens)):
                continue
            chunk = self._next_chunk(sequence, count)
            # A step with no decoding has no time limit. More of a long prompt in such a step would
            # delay another caller's first token.
            if not (decoding or chunk.wants_logits) and _samples_for_another_caller(plan, sequence):
                break
            if (end := self.cache.extend(sequence, chunk.end)) < chunk.end:  # for want of windows
                if not (count := self._in_whole_runs(sequence, end - chunk.start)):
                    self.preempt(sequence)  # or several could wait for each other's windows
                    continue
                chunk = self._next_chunk(sequence, count)
            plan.append((sequence, chunk))
            tokens, work = tokens - count, work - self.cost_model.work(chunk)
        done = (Work(s.owner, s.priority, self.cost_model.work(chunk), s) for s, chunk in plan)
        self._prefill_queue.charge(done)
        return plan

    def _in_whole_runs(self, sequence: Sequence, count: int, most: int = 0) -> int:
        """Image tokens that see each other share a chunk, which may grow to `most` for them."""
        start = self._start(sequence)
        if not (run := sequence.images and sequence.images.run_cut_at(start + count)):
            return count
        if run.start > start:
            return run.start - start
        return run.stop - start if run.stop - start <= most else 0

    def _next_slice(self, sequence: Sequence) -> Work[Sequence]:
        work = self._left(sequence) * self.cost_model.weight(self._start(sequence))
        return Work(sequence.owner, sequence.priority, min(_SLICE_WORK, work), sequence)

    def _with_drafts(self, plan: Plan, most: int) -> Plan:
        drafts = [(s, chunk, self._draft(s, chunk, most)) for s, chunk in plan]
        # No step can be planned while a draft is in flight, so one draft makes every stream wait.
        if self._plans_ahead and sum(starmap(self._gain, drafts)) <= self.cost_model.stall_tokens():
            return plan
        return [(s, self._add_draft(s, chunk, draft)) for s, chunk, draft in drafts]

    def _draft(self, sequence: Sequence, chunk: Chunk, most: int) -> list[int]:
        pending = chunk.end - len(sequence.token_ids)
        # The step yields one token more than the draft has right guesses.
        most = min(most, _tokens_to_come(sequence) - pending - 1)
        if self.cache.long_after and not sequence.is_long:
            most = min(most, self.cache.long_after - chunk.end)
        # A device samples all rows at once, and a guide knows only its next token's mask.
        if most <= 0 or sequence.unscored or (sequence.guide and self._plans_ahead):
            return []
        sequence.drafter = sequence.drafter or Drafter(sequence.token_ids)
        min_acceptance = self.cost_model.min_acceptance(chunk.end)
        return sequence.drafter.draft(sequence.token_ids, pending + most, min_acceptance)[pending:]

    def _gain(self, sequence: Sequence, chunk: Chunk, draft: list[int]) -> float:
        """The tokens that a draft is expected to yield, less what its rows cost."""
        if not (draft and sequence.drafter):
            return 0
        pending = chunk.end - len(sequence.token_ids)
        chances = list(sequence.drafter.chances(pending + len(draft)))[pending:]
        return sum(chances) - len(draft) * self.cost_model.min_acceptance(chunk.end)

    def _add_draft(self, sequence: Sequence, chunk: Chunk, draft: list[int]) -> Chunk:
        if draft:
            del draft[self.cache.extend(sequence, chunk.end + len(draft)) - chunk.end :]
        if not draft:
            return chunk
        token_ids = [*chunk.token_ids, *draft]
        return replace(chunk, token_ids=token_ids, blocks=sequence.blocks, drafted=len(draft))

    def _grow_running(self, in_flight: Plan) -> None:
        if windows := self.cache.windows:
            for sequence in self.running:
                windows.trim(sequence)
        for sequence in list(self.running):
            self._slots.grow(sequence)
        for sequence, chunk in in_flight:
            full = sequence.still_wants(chunk) and len(sequence.blocks) * BLOCK_TOKENS == chunk.end
            if full and _tokens_to_come(sequence) > 1:  # the pending token starts a block
                sequence.blocks += self.cache.pool.take(1) or []


def _samples_for_another_caller(plan: Plan, sequence: Sequence) -> bool:
    return any(chunk.wants_logits and s.owner.caller != sequence.owner.caller for s, chunk in plan)


def _tokens_to_come(sequence: Sequence) -> int:
    return min(sequence.credit, sequence.params.max_tokens - sequence.generated)

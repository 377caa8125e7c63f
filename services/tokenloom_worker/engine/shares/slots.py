"""Moves sequences into and out of the batch, with the cache blocks that they need.

Only running sequences hold blocks. A preempted or paused sequence gives its blocks up. It finds the
blocks again through the prefix cache, unless they were evicted meanwhile.
"""

from contextlib import ExitStack
from itertools import islice

from tokenloom_worker.batch import BLOCK_TOKENS
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.engine.shares.readers import Prefills
from tokenloom_worker.engine.shares.roster import Roster
from tokenloom_worker.fairness import Owner

# Equal claims take turns of this many tokens. A turn may last twice as long, to fill a block.
TURN_TOKENS = 32
# A sequence that needs most of the cache lets others go first for this many steps.
PATIENCE_STEPS = 1024
_MAX_SETBACKS = 3


class Slots:
    def __init__(self, cache: CacheManager, max_running: int, step_tokens: int) -> None:
        self.roster = Roster()
        self.paused: set[Sequence] = set()
        self._cache = cache
        self._max_running = max_running
        self._step_tokens = step_tokens
        self._admitted: list[Sequence] = []  # for the latest step
        self._spared: set[Sequence] = set()  # from preemption, until their first step has ended

    def queue(self, sequence: Sequence) -> None:
        if sequence.may_run:
            self.roster.waiting[sequence] = None
        else:
            self.paused.add(sequence)

    def remove(self, sequence: Sequence) -> bool:
        """Returns whether the sequence was still here."""
        if sequence.blocks:
            self.roster.leave(sequence)
            self._cache.release(sequence)
        elif sequence in self.paused:
            self.paused.remove(sequence)
        elif sequence in self.roster.waiting:
            del self.roster.waiting[sequence]
        else:
            return False
        return True

    def preempt(self, sequence: Sequence) -> None:
        if _has_had_its_turn(sequence):
            sequence.steps_passed_over = 0
        gained = sequence.computed > sequence.furthest
        sequence.setbacks = 0 if gained else sequence.setbacks + 1
        sequence.furthest = max(sequence.furthest, sequence.computed)
        self.remove(sequence)
        self.queue(sequence)

    def grow(self, sequence: Sequence) -> None:
        """Finds blocks for a running sequence's new tokens.

        May preempt any sequence, even itself.
        """
        while sequence.blocks and not self._cache.grow(sequence):
            self.preempt(max(self.roster.running, key=self.roster.weakness))

    def admit(self, step_in_flight: bool) -> None:
        self._spared = set(self._admitted if step_in_flight else ())
        self._admitted = []
        if not (roster := self.roster).waiting:
            return
        # Sequences can preempt each other in a circle. Sparing one of them ensures progress.
        self._spared.update(islice(filter(_keeps_losing_its_work, roster.running), 1))
        # Turns cost nothing only while the cache also keeps the resting sequences' blocks.
        cache = self._cache
        resting = sum(cache.weight(sequence) for sequence in roster.waiting if sequence.generated)
        spare = cache.pool.size // 2 - cache.used - resting if cache.shares_prefixes else -1
        prefills, passed = self._prefills(), set[Owner]()
        blocked = False  # a better claim is waiting for room, which no other claim may then take
        overtaking = False
        for sequence in roster.candidates(spare < 0, passed):
            caller = sequence.owner.caller
            if blocked and not roster.slots_of(caller):
                continue
            if prefills.should_wait(sequence):
                passed.add(sequence.owner)
                continue
            more = 0 if sequence.generated else cache.weight(sequence)
            if self._place(sequence, takes_turns=more <= spare, within_caller=blocked):
                prefills, spare, sequence.overtook = self._prefills(), spare - more, overtaking
            elif not blocked and len(roster.running) < self._max_running and self._hoards(sequence):
                overtaking = True
                sequence.steps_passed_over += not roster.slots_of(caller)
            else:
                blocked = True

    def _prefills(self) -> Prefills:
        return Prefills(self.roster.running, self._step_tokens, self._cache)

    def _place(self, sequence: Sequence, takes_turns: bool, within_caller: bool) -> bool:
        """With `within_caller`, the sequence can only replace another of the same caller."""
        roster, caller = self.roster, sequence.owner.caller
        has_slot = not within_caller and len(roster.running) < self._max_running
        if not (has_slot and self._cache.take(sequence)):
            rivals = [
                other
                for other in roster.running
                if (not within_caller or other.owner.caller == caller) and other not in self._spared
            ]
            if victims := self._victims(sequence, rivals, has_slot):
                for victim in victims:
                    self.preempt(victim)
            elif has_slot or not (takes_turns and self._end_a_turn(sequence, rivals)):
                return False
            if not self._cache.take(sequence):
                return False
        roster.enter(sequence)
        sequence.turn_start = sequence.generated
        self._admitted.append(sequence)
        self._spared.add(sequence)
        return True

    def _victims(
        self, sequence: Sequence, rivals: list[Sequence], has_slot: bool
    ) -> list[Sequence]:
        """The rivals to preempt for `sequence`. Empty if preemption would not make room."""
        roster, victims = self.roster, list[Sequence]()
        shortages = self._cache.shortages(sequence)
        with ExitStack() as uncounted:
            while not (victims and all(s.would_end(without=victims) for s in shortages)):
                only_lacks_blocks = has_slot or victims
                rivals = [other for other in rivals if other not in victims[-1:]]
                weaker = [
                    other
                    for other in rivals
                    if roster.contest(sequence, other) > 0
                    or (only_lacks_blocks and self._owes_blocks(other, sequence))
                ]
                if not (weaker and all(s.might_end(victims + weaker) for s in shortages)):
                    return []
                victims.append(max(weaker, key=roster.weakness))
                uncounted.enter_context(roster.not_counting(victims[-1]))
        return victims

    def _end_a_turn(self, sequence: Sequence, rivals: list[Sequence]) -> bool:
        for other in filter(_has_had_its_turn, rivals):
            if self.roster.contest(sequence, other) == 0:
                self.preempt(other)
                self.roster.line_up(other)
                return True
        return False

    def _hoards(self, waiting: Sequence) -> bool:
        """Whether the caller would hold most of the cache. Others may then overtake `waiting`."""
        own = [s for s in self.roster.running if s.owner.caller == waiting.owner.caller]
        return self._cache.needs_over_half(waiting, own)

    def _owes_blocks(self, running: Sequence, waiting: Sequence) -> bool:
        """Whether `running` must give its blocks to `waiting`, whose caller has no slot.

        A sequence that needs most of the cache gives way to smaller sequences. After it has been
        passed over for PATIENCE_STEPS, the sequences that overtook it give way instead.
        """
        if self.roster.slots_of(waiting.owner.caller) or waiting.priority > running.priority:
            return False
        if waiting.steps_passed_over >= PATIENCE_STEPS:
            return running.overtook
        owed_a_turn = running.steps_passed_over >= PATIENCE_STEPS and not _has_had_its_turn(running)
        giant = self._cache.needs_over_half(running)
        return giant and not (owed_a_turn or self._cache.needs_over_half(waiting))


def _keeps_losing_its_work(sequence: Sequence) -> bool:
    return sequence.setbacks >= _MAX_SETBACKS and sequence.computed <= sequence.furthest


def _has_had_its_turn(sequence: Sequence) -> bool:
    """A turn best ends on a full block, because the prefix cache then keeps all of the work."""
    whole_blocks = sequence.computed % BLOCK_TOKENS == 0
    return sequence.generated - sequence.turn_start >= TURN_TOKENS * (1 if whole_blocks else 2)

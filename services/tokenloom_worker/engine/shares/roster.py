"""Who runs and who waits, and whose claim to a slot is better."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.fairness import Owner

_RESUMES_FIRST = 2**62

# A sequence's claim to a slot: whether its caller has a slot, its priority, the count of its
# caller's slots, and the count of its request's slots. Lower is better.
# Every caller's first slot comes before priority, so that no caller is shut out.
Claim = tuple[bool, int, int, int]


class Roster:
    def __init__(self) -> None:
        self.running: list[Sequence] = []
        self.waiting: dict[Sequence, None] = {}
        self._caller_slots: Counter[str] = Counter()
        self._request_slots: Counter[Owner] = Counter()
        self._arrivals = itertools.count()

    @property
    def callers(self) -> int:
        """How many callers have a slot."""
        return len(self._caller_slots)

    def line_up(self, sequence: Sequence, resumed: bool = False) -> None:
        """Puts a sequence last in the order. Resumed sequences go before all the others."""
        sequence.order = next(self._arrivals) - resumed * _RESUMES_FIRST

    def enter(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self.running.append(sequence)
        self._count(sequence.owner, 1)

    def leave(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._count(sequence.owner, -1)

    @contextmanager
    def not_counting(self, running: Sequence) -> Iterator[None]:
        """In this block, claims are as they would be without `running`."""
        self._count(running.owner, -1)
        try:
            yield
        finally:
            self._count(running.owner, 1)

    def slots_of(self, caller: str) -> int:
        return self._caller_slots.get(caller, 0)

    def claim(self, sequence: Sequence, vacated_by: Sequence | None = None) -> Claim:
        """The claim to a free slot, or to the slot that `vacated_by` holds."""
        owner = sequence.owner
        callers = self._caller_slots.get(owner.caller, 0)
        requests = self._request_slots.get(owner, 0)
        if vacated_by:
            callers -= vacated_by.owner.caller == owner.caller
            requests -= vacated_by.owner == owner
        return callers > 0, sequence.priority, callers, requests

    def weakness(self, running: Sequence) -> tuple[Claim, int]:
        """Of the running sequences, the one with the greatest weakness is preempted first."""
        return self.claim(running, running), running.order

    def contest(self, waiting: Sequence, running: Sequence) -> int:
        """1 if `waiting` has the better claim to `running`'s slot, 0 for a tie, or else -1."""
        # How a caller divides its slots among its requests does not concern other callers.
        fields = None if waiting.owner.caller == running.owner.caller else -1
        ours, theirs = self.claim(waiting, running)[:fields], self.claim(running, running)[:fields]
        return (ours < theirs) - (ours > theirs)

    def candidates(self, started_first: bool, passed: set[Owner]) -> Iterator[Sequence]:
        """The waiting sequences, best claim first, as the claims stand after each admission.

        Admit each sequence, or add its owner to `passed`. Otherwise its caller's turn ends.
        """

        def key(sequence: Sequence) -> tuple[Claim, bool, int]:
            return self.claim(sequence), started_first and not sequence.generated, sequence.order

        queues: dict[str, list[Sequence]] = {}  # the best last
        for sequence in sorted(self.waiting, key=key, reverse=True):
            queues.setdefault(sequence.owner.caller, []).append(sequence)
        heads = sorted((key(queue[-1]), caller) for caller, queue in queues.items())
        while heads:
            queue = queues[caller := heapq.heappop(heads)[1]]
            yield (sequence := queue.pop())
            if sequence not in self.waiting:
                queue.sort(key=key, reverse=True)
            elif sequence.owner not in passed:
                continue
            while queue and queue[-1].owner in passed:
                queue.pop()
            if queue:
                heapq.heappush(heads, (key(queue[-1]), caller))

    def _count(self, owner: Owner, slots: int) -> None:
        self._caller_slots[owner.caller] += slots
        self._request_slots[owner] += slots
        if not self._request_slots[owner]:
            del self._request_slots[owner]
        if not self._caller_slots[owner.caller]:
            del self._caller_slots[owner.caller]

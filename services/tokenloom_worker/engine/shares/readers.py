"""Decides whether a queued sequence should wait for a running sequence's prefill."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable

from tokenloom_worker.batch import BLOCK_TOKENS
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.fairness import Owner


class Prefills:
    """A sequence that waits for another's prefill can then reuse the blocks that it computed."""

    def __init__(self, running: Iterable[Sequence], step_tokens: int, cache: CacheManager) -> None:
        self._cache = cache
        self._step_tokens = step_tokens
        self._by_request: dict[Owner, list[Sequence]] = defaultdict(list)
        self._backlogs: Counter[str] = Counter()  # by caller
        # The prefills, by the index and the digest of the block that each computes next.
        self._coming: dict[int, dict[bytes, list[Sequence]]] = defaultdict(dict)
        for prefill in (sequence for sequence in running if sequence.uncomputed > 1):
            self._by_request[prefill.owner].append(prefill)
            self._backlogs[prefill.owner.caller] += 1
            index = prefill.computed // BLOCK_TOKENS
            if cache.shares_prefixes and index < len(prefill.token_ids) // BLOCK_TOKENS:
                self._coming[index].setdefault(prefill.digest(index), []).append(prefill)

    def should_wait(self, sequence: Sequence) -> bool:
        """Also has the awaited prefill save its recurrent state where the two prompts diverge."""
        if prefill := self._awaited_by(sequence):
            if states := self._cache.states:
                states.mark(prefill, _common_blocks(sequence, prefill))
            return True
        siblings = self._by_request.get(sequence.owner, ())
        unread = sum(s.uncomputed for s in siblings if s.priority <= sequence.priority)
        return unread >= self._step_tokens

    def _awaited_by(self, sequence: Sequence) -> Sequence | None:
        priority, caller = sequence.priority, sequence.owner.caller
        blocks = sequence.skippable // BLOCK_TOKENS
        for index, by_digest in self._coming.items():
            for prefill in by_digest.get(sequence.digest(index), ()) if index < blocks else ():
                # Never wait for another caller's prompt while that prompt queues behind others.
                is_next = (
                    prefill.owner.caller == caller or self._backlogs[prefill.owner.caller] == 1
                )
                if (
                    is_next
                    and prefill.priority <= priority
                    and self._is_worth_waiting(sequence, prefill)
                ):
                    return prefill
        return None

    def _is_worth_waiting(self, waiting: Sequence, prefill: Sequence) -> bool:
        """Whether waiting helps.

        A prefill that found no cached window or state recomputes blocks that `waiting` may have in
        the cache already.
        """
        if waiting.last_cached <= prefill.computed:  # `find` is too slow for a whole queue
            return True
        return self._cache.find(waiting).blocks < _common_blocks(waiting, prefill)


def _common_blocks(waiting: Sequence, prefill: Sequence) -> int:
    most = min(waiting.skippable, len(prefill.token_ids)) // BLOCK_TOKENS
    return bisect_left(range(most), True, key=lambda i: waiting.digest(i) != prefill.digest(i))

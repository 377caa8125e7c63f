"""Decides whether a waiting sequence should wait for running sequences that are reading prompts."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable

from tokenloom_worker.batch import BLOCK_TOKENS
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.fairness import Owner


class Readers:
    """A sequence that waits for a reader can then reuse the blocks that the reader computed."""

    def __init__(self, running: Iterable[Sequence], step_tokens: int, cache: CacheManager) -> None:
        self._cache = cache
        self._step_tokens = step_tokens
        self._by_request: dict[Owner, list[Sequence]] = defaultdict(list)
        self._backlogs: Counter[str] = Counter()  # by caller
        # The readers, by the index and the digest of the block that each reader computes next.
        self._coming: dict[int, dict[bytes, list[Sequence]]] = defaultdict(dict)
        for reader in (sequence for sequence in running if sequence.uncomputed > 1):
            self._by_request[reader.owner].append(reader)
            self._backlogs[reader.owner.caller] += 1
            index = reader.computed // BLOCK_TOKENS
            if cache.shares_prefixes and index < len(reader.token_ids) // BLOCK_TOKENS:
                self._coming[index].setdefault(reader.digest(index), []).append(reader)

    def hold_up(self, sequence: Sequence) -> bool:
        """Also has the awaited reader save its recurrent state where the two prompts part."""
        if reader := self._awaited_by(sequence):
            if states := self._cache.states:
                states.mark(reader, _common_blocks(sequence, reader))
            return True
        siblings = self._by_request.get(sequence.owner, ())
        unread = sum(s.uncomputed for s in siblings if s.priority <= sequence.priority)
        return unread >= self._step_tokens

    def _awaited_by(self, sequence: Sequence) -> Sequence | None:
        priority, caller = sequence.priority, sequence.owner.caller
        blocks = sequence.skippable // BLOCK_TOKENS
        for index, by_digest in self._coming.items():
            for reader in by_digest.get(sequence.digest(index), ()) if index < blocks else ():
                # Never wait for another caller's prompt while that prompt queues behind others.
                is_next = reader.owner.caller == caller or self._backlogs[reader.owner.caller] == 1
                if is_next and reader.priority <= priority and self._gains(sequence, reader):
                    return reader
        return None

    def _gains(self, waiting: Sequence, reader: Sequence) -> bool:
        """A reader that found no window or state computes again what `waiting` may have cached."""
        if waiting.last_cached <= reader.computed:  # `find` is too slow for a whole queue
            return True
        return self._cache.find(waiting).blocks < _common_blocks(waiting, reader)


def _common_blocks(waiting: Sequence, reader: Sequence) -> int:
    most = min(waiting.skippable, len(reader.token_ids)) // BLOCK_TOKENS
    return bisect_left(range(most), True, key=lambda i: waiting.digest(i) != reader.digest(i))

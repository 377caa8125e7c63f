"""Bounds the features that are held for prompts which the engine has yet to read."""

import asyncio
from collections import Counter

from tokenloom_worker.engine.sequence import Sequence

_SHARES = 4  # a caller may fill one. A larger request counts as one share, so it still fits


class Room:
    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._share_bytes = size_bytes // _SHARES
        self._held: dict[Sequence, int] = {}
        self._waiting: dict[Sequence, tuple[int, asyncio.Event]] = {}  # oldest first

    async def reserve(self, sequence: Sequence, size_bytes: int) -> None:
        """Replaces any earlier reservation, so that no sequence waits while it holds room."""
        self._held.pop(sequence, None)
        self._waiting[sequence] = min(size_bytes, self._share_bytes), (admitted := asyncio.Event())
        self._admit()
        await admitted.wait()

    def release(self, sequence: Sequence) -> None:
        """Also ends its place in the queue."""
        if self._held.pop(sequence, None) or self._waiting.pop(sequence, None):
            self._admit()

    def _admit(self) -> None:
        by_caller: Counter[str] = Counter()
        for sequence, size_bytes in self._held.items():
            by_caller[sequence.owner.caller] += size_bytes
        at_their_share: set[str] = set()
        # A sequence with a reader in mid-answer goes first.
        for sequence in sorted(self._waiting, key=lambda s: (not s.generated, s.priority)):
            caller, (size_bytes, admitted) = sequence.owner.caller, self._waiting[sequence]
            if caller in at_their_share or by_caller[caller] + size_bytes > self._share_bytes:
                at_their_share.add(caller)
                continue
            if by_caller.total() + size_bytes > self._size_bytes:
                return
            del self._waiting[sequence]
            self._held[sequence] = size_bytes
            by_caller[caller] += size_bytes
            admitted.set()

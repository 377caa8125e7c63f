"""Shares the outside engine's slots among generations, by the same claims as our own engine."""

import asyncio
from typing import Protocol

from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.engine.shares.roster import Roster


class SlotHolder(Protocol):
    def run(self) -> None:
        """Called when the generation gets a slot."""

    def halt(self) -> None:
        """Called when the slot goes to a better claim. The generation then waits for another."""


class Places:
    """Equal claims do not take turns, since the engine may have to read a context again."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._roster = Roster()
        self._holders: dict[Sequence, SlotHolder] = {}
        self._due = False

    def ask(self, sequence: Sequence, holder: SlotHolder) -> None:
        if sequence not in self._holders:
            self._holders[sequence] = holder
            self._roster.line_up(sequence, resumed=sequence.generated > 0)
            self._roster.waiting[sequence] = None
            self._share_soon()

    def leave(self, sequence: Sequence) -> None:
        if not self._holders.pop(sequence, None):
            return
        if sequence in self._roster.waiting:
            del self._roster.waiting[sequence]
        else:
            self._roster.leave(sequence)
            self._share_soon()

    def _share_soon(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._share)

    def _share(self) -> None:
        self._due, roster, weakest = False, self._roster, None
        for sequence in roster.candidates(started_first=True, passed=set()):
            if len(roster.running) >= self._size:
                weakest = weakest or max(roster.running, key=roster.weakness)
                if roster.contest(sequence, weakest) <= 0:
                    continue
                roster.leave(weakest)
                roster.waiting[weakest] = None
                self._holders[weakest].halt()
                weakest = None
            roster.enter(sequence)
            self._holders[sequence].run()

"""Decides whom a full worker turns away."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from tokenloom import TokenloomError
from tokenloom.internal.images import image_bytes
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import is_resumed
from tokenloom.v1.generate_pb2 import Start
from tokenloom_worker.fairness import Owner
from tokenloom_worker.host.runtime import BaseGeneration


class Admission:
    def __init__(self, live: Collection[BaseGeneration], limit: int) -> None:
        self._live = live
        self._limit = limit
        # The (caller, priority, resumed) of requests refused since `live` last changed.
        # A similar request is refused without a search, so that a flood is cheap.
        self._refused: set[tuple[str, int, bool]] = set()

    def note_change(self) -> None:
        self._refused.clear()

    def make_room(self, start: Start) -> None:
        """Raises if `start` is turned away. Admitting `start` may fail a waiting generation."""
        resumed = is_resumed(start)
        # A stream that has started must finish, so a resume may go past the limit, but not far.
        if len(self._live) < self._limit * (2 if resumed else 1):
            return
        kind = start.caller, start.spec.priority, resumed
        owner = Owner.of(start.caller, start.request_id)
        if kind not in self._refused:
            if self._finds_room(owner, start.spec.priority):
                return
            alone = all(generation.owner != owner for generation in self._live)
            if alone and len(self._refused) < self._limit:
                self._refused.add(kind)
        raise failures.overloaded(f"a worker takes {self._limit} generations at a time")

    def _finds_room(self, owner: Owner, priority: int) -> bool:
        by_request = Counter([owner, *(generation.owner for generation in self._live)])
        by_caller = Counter(each.caller for each in by_request.elements())

        def usage(owner: Owner, priority: int) -> tuple[int, int, int]:
            return by_caller[owner.caller], priority, by_request[owner]

        own_usage, most_held = usage(owner, priority), max(by_caller.values())
        worse = [g for g in self._live if usage(g.owner, g.priority) > own_usage]
        waiting = [
            g for g in worse if g.can_be_displaced and by_caller[g.owner.caller] == most_held
        ]
        if waiting:
            victim = max(reversed(waiting), key=lambda g: usage(g.owner, g.priority))  # the newest
            victim.fail(_displaced(self._limit))
            return True
        # No heavier user's generation can be displaced, so the newcomer goes past the limit.
        # The caller that holds the most gets a lower ceiling, which leaves room for other callers.
        ceiling = self._limit * (3 if by_caller[owner.caller] < most_held else 2)
        return bool(worse) and len(self._live) < ceiling


class ImageLimit:
    """Bounds the files that live generations hold. No context length does, as it does for text."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._held: dict[BaseGeneration, tuple[str, int]] = {}  # a caller, and its bytes

    def check(self, start: Start) -> None:
        """A caller below its share may pass the limit. A resumed stream may go further still."""
        if not (size_bytes := image_bytes(start.spec.chat)):
            return
        by_caller = Counter({start.caller: size_bytes})
        for caller, held_bytes in self._held.values():
            by_caller[caller] += held_bytes
        is_modest = by_caller[start.caller] <= self._limit_bytes // len(by_caller)
        if by_caller.total() > self._limit_bytes * (3 if is_resumed(start) else 1 + is_modest):
            message = f"a worker holds {self._limit_bytes} bytes of images at a time"
            raise failures.overloaded(message)

    def hold(self, start: Start, generation: BaseGeneration) -> None:
        if size_bytes := image_bytes(start.spec.chat):
            self._held[generation] = start.caller, size_bytes
            generation.add_end_callback(self._held.pop)


class CallLimit:
    """Bounds unary calls. A caller below its share still gets in when others fill the limit."""

    def __init__(self, method: str, limit: int) -> None:
        self.total = 0
        self._method = method
        self._limit = limit
        self._by_caller: Counter[str] = Counter()

    @contextmanager
    def held_by(self, caller: str) -> Iterator[None]:
        share = self._limit // len({caller, *self._by_caller})
        if self.total >= self._limit * (2 if self._by_caller[caller] < share else 1):
            message = f"a worker takes {self._limit} {self._method} calls at a time"
            raise failures.overloaded(message)
        self.total += 1
        self._by_caller[caller] += 1
        try:
            yield
        finally:
            self.total -= 1
            self._by_caller -= Counter([caller])


def _displaced(limit: int) -> TokenloomError:
    return failures.overloaded(
        f"a worker takes {limit} generations at a time, and gave this one's place in the queue "
        "to a more urgent request, or to a caller with fewer"
    )

"""Decides which line goes to which gateway next. Owners get equal shares of a model's places."""

import asyncio
import itertools
from collections import Counter, deque
from dataclasses import dataclass

from tokenloom.v1 import batch_pb2 as pb
from tokenloom_service.batches import EMBEDDINGS
from tokenloom_store.batches.backlog import Backlog
from tokenloom_store.batches.jsonl import Line
from tokenloom_store.batches.lines import BYTES_PER_STEP

MAX_LINES_IN_FLIGHT = 2048
MAX_BYTES_IN_FLIGHT = 32 * 2**20
MAX_UNSAVED_BYTES = 16 * 2**20

# For names that no worker has. Their lines are refused at once, or wait for a model to load.
_NO_POOL = pb.BatchOffer.Pool(names=[""], generations=16, embedding_calls=16)

PoolKey = tuple[str, bool]  # a model's main name, and whether the lines embed


@dataclass(frozen=True, slots=True)
class _Assignment:
    backlog: Backlog
    line: Line
    pool: PoolKey


class Gateway:
    """The store's end of one AnswerLines stream."""

    def __init__(self) -> None:
        self.pools: dict[str, pb.BatchOffer.Pool] = {}  # by any of their names
        self.owners: dict[str, int] = {}
        self.asked: dict[int, _Assignment] = {}
        self.by_owner: Counter[str] = Counter()
        self.unsent: deque[int] = deque()
        self.dropped: list[int] = []
        self.has_news = asyncio.Event()

    def take_offer(self, offer: pb.BatchOffer) -> None:
        self.pools = {name: pool for pool in offer.pools for name in pool.names}
        self.owners = dict(offer.owners)

    def has_room(self, owner: str, places: int) -> bool:
        """A line that needs more than all of an owner's places goes alone."""
        taken = self.by_owner[owner]
        return owner in self.owners and (not taken or taken + places <= self.owners[owner])

    def next_message(self) -> pb.AnswerLinesResponse:
        message, size_bytes = pb.AnswerLinesResponse(dropped_ids=self.dropped), 0
        self.dropped.clear()
        while self.unsent and size_bytes < BYTES_PER_STEP:
            if asked := self.asked.get(id_ := self.unsent.popleft()):
                message.lines.append(_on_the_wire(id_, asked.backlog, asked.line))
                size_bytes += len(asked.line.body)
        if not self.unsent:
            self.has_news.clear()
        return message


class Dispatcher:
    def __init__(self) -> None:
        self.gateways: list[Gateway] = []
        self._backlogs: list[Backlog] = []
        self._ids = itertools.count(1)
        self._by_owner: Counter[str] = Counter()
        self._by_pool: Counter[PoolKey] = Counter()
        self._lines = self._bytes = 0

    @property
    def is_behind(self) -> bool:
        """Whether results come faster than the database takes them."""
        return sum(backlog.unsaved_bytes for backlog in self._backlogs) > MAX_UNSAVED_BYTES

    def models_for(self, owner: str) -> set[str] | None:
        """None if no gateway answers for that owner."""
        pools = [gateway.pools for gateway in self.gateways if owner in gateway.owners]
        return set().union(*pools) if pools else None

    def detach(self, gateway: Gateway) -> None:
        self.gateways.remove(gateway)
        for id_ in reversed(list(gateway.asked)):
            asked = self._end(gateway, id_)
            asked.backlog.put_back(asked.line)
        self.dispatch()

    def add(self, backlog: Backlog) -> None:
        self._backlogs.append(backlog)

    def remove(self, backlog: Backlog) -> None:
        self._backlogs.remove(backlog)
        for gateway in self.gateways:
            for id_ in [id_ for id_, asked in gateway.asked.items() if asked.backlog is backlog]:
                self._end(gateway, id_)
                gateway.dropped.append(id_)
                gateway.has_news.set()

    def take_answer(self, gateway: Gateway, answer: pb.BatchAnswer) -> None:
        if answer.id in gateway.asked:
            asked = self._end(gateway, answer.id)
            asked.backlog.record(asked.line, answer)

    def dispatch(self) -> None:
        """Fills the free places. Each goes to the owner, and then the batch, that has fewest."""
        candidates = [] if self.is_behind else list(self._backlogs)
        while candidates:
            backlog = min(candidates, key=lambda b: (self._by_owner[b.owner], b.in_flight))
            if not self._ask_next(backlog):
                candidates.remove(backlog)

    def _ask_next(self, backlog: Backlog) -> bool:
        if not (line := backlog.next_line()) or not (gateway := self._gateway_for(backlog, line)):
            return False
        pool, embeds = gateway.pools.get(line.model, _NO_POOL), backlog.endpoint == EMBEDDINGS
        key = pool.names[0], embeds
        is_full = (
            self._by_pool[key] + line.places
            > (pool.embedding_calls if embeds else pool.generations)
            or self._lines >= MAX_LINES_IN_FLIGHT
            or self._bytes + len(line.body) > MAX_BYTES_IN_FLIGHT
        )
        # Every owner gets one line, however long the others' lines take.
        if is_full and self._by_owner[backlog.owner]:
            return False
        backlog.take(line)
        gateway.asked[id_ := next(self._ids)] = asked = _Assignment(backlog, line, key)
        gateway.unsent.append(id_)
        gateway.has_news.set()
        self._count(gateway, asked, 1)
        # Among equals, the batch that was served longest ago is next.
        self._backlogs.remove(backlog)
        self._backlogs.append(backlog)
        return True

    def _gateway_for(self, backlog: Backlog, line: Line) -> Gateway | None:
        able = (
            gateway
            for gateway in self.gateways
            if gateway.has_room(backlog.owner, line.places)
            and (line.model in gateway.pools or line.model not in backlog.known_models)
        )
        return min(able, key=lambda gateway: len(gateway.asked), default=None)

    def _end(self, gateway: Gateway, id_: int) -> _Assignment:
        self._count(gateway, asked := gateway.asked.pop(id_), -1)
        return asked

    def _count(self, gateway: Gateway, asked: _Assignment, change: int) -> None:
        asked.backlog.in_flight += change
        gateway.by_owner[asked.backlog.owner] += change * asked.line.places
        self._by_owner[asked.backlog.owner] += change * asked.line.places
        self._by_pool[asked.pool] += change * asked.line.places
        self._lines += change
        self._bytes += change * len(asked.line.body)


def _on_the_wire(id_: int, backlog: Backlog, line: Line) -> pb.BatchLine:
    return pb.BatchLine(
        id=id_,
        owner=backlog.owner,
        batch_id=backlog.batch_id,
        number=line.number,
        endpoint=backlog.endpoint,
        body=line.body,
        model=line.model,
        awaits_model=line.model in backlog.known_models,
    )

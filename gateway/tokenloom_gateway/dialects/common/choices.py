"""The generations of one HTTP request, started and read together."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tokenloom import AsyncGeneration, Move, Result, TokenloomError
from tokenloom.internal.deltas import Answer
from tokenloom.internal.mesh.source import Source
from tokenloom.internal.resuming.inbox import Part
from tokenloom.internal.resuming.resumption import Resumption
from tokenloom.v1.generate_pb2 import Delta, Start
from tokenloom_gateway.limits.answers import Recording, ReplyBudget, Unkept, check_logprobs
from tokenloom_gateway.limits.lanes import LANES
from tokenloom_service.rpc.incoming import check_lists

WORKER_HEADER = "x-tokenloom-worker"

# Until a choice is accepted, its input is copied several times over.
_UNACCEPTED_BYTES = 2 * 2**20

Kept = TypeVar("Kept", bound=Answer)
Read = TypeVar("Read")
Piece = tuple[int, Delta | Move | Result]  # the choice's index, and its next delta, move or end


@dataclass
class Starts:
    """A Start for each input. What they have in common may be held once, in `shared`."""

    inputs: Sequence[Start]
    shared: Start = field(default_factory=Start)

    def __post_init__(self) -> None:
        for start in (*self.inputs, self.shared):
            check_lists(start.spec)

    def copy(self, index: int, choice: int) -> Start:
        start = Start()
        start.CopyFrom(self.inputs[index])
        start.MergeFrom(self.shared)
        start.spec.choice_index = choice
        return start


class Choices:
    """The generations keep nothing that has been read, unless `record` or `keep` says so."""

    def __init__(
        self, generations: Sequence[AsyncGeneration], resumption: Resumption | None = None
    ) -> None:
        self.generations = generations
        self.resumption = resumption
        if resumption:
            resumption.open([generation.accepted for generation in generations])
        self.keep(Unkept)

    @classmethod
    async def start(
        cls,
        mesh: Source,
        starts: Starts,
        n: int,
        streamed: bool,
        resumption: Resumption | None = None,
    ) -> "Choices":
        """Returns once `n` choices of each input are accepted. If one is refused, none goes on."""
        tasks: dict[tuple[int, int], asyncio.Task[AsyncGeneration]] = {}

        async def begin(start: Start, index: int = 0, choice: int = 0) -> AsyncGeneration:
            number, total = index * n + choice, len(starts.inputs) * n
            part = Part(resumption, index, number, total) if resumption else None
            return await AsyncGeneration(mesh, start, part)._await_acceptance()

        async def begin_all(choices: range) -> list[AsyncGeneration]:
            unaccepted_bytes = 0
            for index, choice in itertools.product(range(len(starts.inputs)), choices):
                start = starts.copy(index, choice)
                unaccepted_bytes += start.ByteSize()
                tasks[index, choice] = asyncio.create_task(begin(start, index, choice))
                await LANES.take_turn()
                if unaccepted_bytes > _UNACCEPTED_BYTES:
                    await asyncio.gather(*tasks.values())
                    unaccepted_bytes = 0
            return await asyncio.gather(*tasks.values())

        def check_size(first_choices: list[AsyncGeneration]) -> None:
            spec = (starts.shared if starts.inputs[1:] else starts.inputs[0]).spec
            if spec.HasField("logprobs"):
                check_logprobs(spec.logprobs, (g.accepted for g in first_choices), n, streamed)

        if len(starts.inputs) == n == 1:
            generation = await begin(starts.inputs[0])
            try:
                check_size([generation])
            except BaseException:
                generation.cancel()
                raise
            return cls([generation], resumption)
        try:
            # First choices go first, so that bad input is sent once and not n times.
            check_size(await begin_all(range(1)))
            await begin_all(range(1, n))
        except BaseException:
            for task in tasks.values():
                if not task.cancel() and not task.cancelled() and not task.exception():
                    task.result().cancel()
            raise
        return cls([tasks[key].result() for key in sorted(tasks)], resumption)

    def keep(self, new_answer: Callable[[], Kept]) -> list[Kept]:
        """Gives each choice's deltas to an answer of its own. Call it before reading any."""
        answers = [new_answer() for _ in self.generations]
        for generation, answer in zip(self.generations, answers, strict=True):
            generation._inbox.answer = answer
        return answers

    def record(self, keeps_deltas: bool) -> list[Recording]:
        budget = ReplyBudget()
        return self.keep(lambda: Recording(budget, keeps_deltas))

    @property
    def headers(self) -> dict[str, str]:
        return {WORKER_HEADER: self.generations[0].accepted.worker_address}

    def note_failure(self, error: TokenloomError) -> None:
        """For a stream's failure that no generation raised. The events after it get no new ids."""
        if self.resumption:
            self.resumption.failure = error

    def cancel(self) -> None:
        for generation in self.generations:
            generation.cancel()

    async def results(self) -> list[Result]:
        return await self.read(AsyncGeneration.result)

    async def read(self, reader: Callable[[AsyncGeneration], Awaitable[Read]]) -> list[Read]:
        try:
            # Read together: a generation that nobody reads is paused.
            return await asyncio.gather(*map(reader, self.generations))
        finally:
            self.cancel()

    def pieces(self) -> AsyncGenerator[Piece]:
        if len(self.generations) == 1:
            return self._pieces_of(0)
        return self._in_turns() if self.resumption else self._interleaved()

    async def _pieces_of(self, index: int) -> AsyncGenerator[Piece]:
        moves, told = self.generations[index].moves, 0
        async for delta in self.generations[index]:
            while told < len(moves):
                yield index, moves[told]
                told += 1
            yield index, delta
        yield index, await self.generations[index].result()

    async def _in_turns(self) -> AsyncGenerator[Piece]:
        """In an order that does not depend on timing.

        A queued choice cannot block this: the others run out of credit, and leave the batch.
        """
        turns = deque(map(self._pieces_of, range(len(self.generations))))
        while turns:
            yield (piece := await anext(turns[0]))
            if isinstance(piece[1], Delta):
                turns.rotate(-1)
            elif isinstance(piece[1], Result):
                await turns.popleft().aclose()

    async def _interleaved(self) -> AsyncGenerator[Piece]:
        queue: asyncio.Queue[Piece | Exception] = asyncio.Queue(len(self.generations))

        async def forward(index: int) -> None:
            try:
                async for piece in self._pieces_of(index):
                    await queue.put(piece)
            except Exception as error:
                await queue.put(error)

        tasks = [asyncio.create_task(forward(index)) for index in range(len(self.generations))]
        try:
            unfinished = len(tasks)
            while unfinished:
                if isinstance(piece := await queue.get(), Exception):
                    raise piece
                unfinished -= isinstance(piece[1], Result)
                yield piece
        finally:
            for task in tasks:
                task.cancel()

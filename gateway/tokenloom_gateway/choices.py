"""The generations of one HTTP request, started and read together."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Sequence
from typing import Any

from tokenloom import AsyncGeneration, Result
from tokenloom.v1.generate_pb2 import Delta

WORKER_HEADER = "x-tokenloom-worker"

Piece = tuple[int, Delta | Result]  # the choice's index, and its next delta or its end


class Choices:
    def __init__(self, generations: Sequence[AsyncGeneration]) -> None:
        self.generations = generations

    @classmethod
    async def start(cls, starts: Sequence[Coroutine[Any, Any, AsyncGeneration]]) -> "Choices":
        """Returns once all are accepted. If one is refused, none goes on."""
        tasks = [asyncio.create_task(start) for start in starts]
        try:
            return cls(await asyncio.gather(*tasks))
        except BaseException:
            for task in tasks:
                if not task.cancel() and not task.cancelled() and not task.exception():
                    task.result().cancel()
            raise

    @property
    def headers(self) -> dict[str, str]:
        return {WORKER_HEADER: self.generations[0].accepted.worker_address}

    def cancel(self) -> None:
        for generation in self.generations:
            generation.cancel()

    async def results(self) -> list[Result]:
        try:
            # Read together: a generation that nobody reads is paused.
            return await asyncio.gather(*(generation.result() for generation in self.generations))
        finally:
            self.cancel()

    def pieces(self) -> AsyncGenerator[Piece]:
        return self._pieces_of(0) if len(self.generations) == 1 else self._interleaved()

    async def _pieces_of(self, index: int) -> AsyncGenerator[Piece]:
        async for delta in self.generations[index]:
            yield index, delta
        yield index, await self.generations[index].result()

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

"""Runs sequences that only read their input, as embedding and reranking do, on the engine."""

import asyncio
from dataclasses import dataclass

from tokenloom import TokenloomError
from tokenloom_worker.engine.loop import Engine
from tokenloom_worker.engine.outputs import Dropped, Output, Read, Scheduled
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.runtimes.local.errors import error_for

MAX_READS_AT_ONCE = 16  # of one request. Each takes a generation's slot in the engine


@dataclass
class _Pending:
    end: asyncio.Future[Read | Dropped]
    cached_tokens: int = 0


class Reads:
    def __init__(self, model: LoadedModel, engine: Engine) -> None:
        self._model = model
        self._engine = engine
        self._pending: dict[Sequence, _Pending] = {}

    async def run(self, sequences: list[Sequence]) -> list[tuple[Read, int]]:
        """Each sequence's result, with the number of its tokens that were cached."""
        for sequence in sequences:
            self._pending[sequence] = _Pending(asyncio.get_running_loop().create_future())
            self._engine.add(sequence)
        try:
            pending, results = [self._pending[sequence] for sequence in sequences], []
            ends = await asyncio.gather(*(each.end for each in pending))
            for each, end in zip(pending, ends, strict=True):
                if isinstance(end, Dropped):
                    raise error_for(end, self._model)
                results.append((end, each.cached_tokens))
            return results
        finally:
            for sequence in sequences:
                del self._pending[sequence]
                self._engine.remove(sequence)

    def take(self, sequence: Sequence, output: Output) -> None:
        if not (pending := self._pending.get(sequence)) or pending.end.done():
            return
        if isinstance(output, Scheduled):
            pending.cached_tokens = output.cached_tokens
        elif isinstance(output, Read | Dropped):
            pending.end.set_result(output)

    def fail_all(self, error: TokenloomError) -> None:
        for pending in self._pending.values():
            if not pending.end.done():
                pending.end.set_exception(error)

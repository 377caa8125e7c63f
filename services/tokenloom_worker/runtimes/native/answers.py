"""Reranks with a chat model: a pair's score comes from the logits of "yes" and "no" after it."""

import asyncio
from typing import Any

import numpy as np

from tokenloom import TokenloomError
from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.loop import Engine
from tokenloom_worker.engine.outputs import Dropped, Output, Read, Scheduled
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.fairness import Owner
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.runtimes.local.errors import error_for
from tokenloom_worker.text.scoring.inputs import Ids

_AT_ONCE = 16  # each input takes a generation's place in the engine


class AnswerLogits:
    def __init__(self, model: LoadedModel, engine: Engine) -> None:
        self._model = model
        self._engine = engine
        self._awaited: dict[Sequence, asyncio.Future[Read | Dropped]] = {}
        self._cached_tokens: dict[Sequence, int] = {}

    async def compute(
        self, inputs: list[Ids], owner: Owner, adapter_id: str = "", adapter: Any = None
    ) -> tuple[Floats, int]:
        """The scores, as [inputs, 1], and how many of the inputs' tokens were cached."""
        assert self._model.scoring
        picked = self._model.scoring.answer_ids
        # The salt keeps other callers from learning, through the prefix cache, what was scored.
        params, salt = SamplingParams(max_tokens=1), f"scored by {owner.caller}"

        def sequence_of(ids: Ids) -> Sequence:
            new = Sequence(
                ids, params, credit=1, owner=owner, cache_salt=salt, adapter_id=adapter_id
            )
            new.adapter, new.picked_ids = adapter, picked
            return new

        # The first input runs alone, so that all others find the query in the prefix cache.
        batches = [inputs[:1], *(inputs[i : i + _AT_ONCE] for i in range(1, len(inputs), _AT_ONCE))]
        results = [result for b in batches for result in await self._run([*map(sequence_of, b)])]
        scores = [[logits[0] - sum(logits[1:])] for logits, _ in results]
        return np.array(scores, np.float32), sum(cached for _, cached in results)

    def take(self, sequence: Sequence, output: Output) -> None:
        if not (future := self._awaited.get(sequence)) or future.done():
            return
        if isinstance(output, Scheduled):
            self._cached_tokens[sequence] = output.cached_tokens
        elif isinstance(output, Read | Dropped):
            future.set_result(output)

    def fail_all(self, error: TokenloomError) -> None:
        for future in self._awaited.values():
            if not future.done():
                future.set_exception(error)

    async def _run(self, sequences: list[Sequence]) -> list[tuple[tuple[float, ...], int]]:
        for sequence in sequences:
            self._awaited[sequence] = asyncio.get_running_loop().create_future()
            self._cached_tokens[sequence] = 0
            self._engine.add(sequence)
        try:
            outputs = await asyncio.gather(*(self._awaited[s] for s in sequences))
            results = []
            for sequence, output in zip(sequences, outputs, strict=True):
                if isinstance(output, Dropped):
                    raise error_for(output, self._model)
                results.append((output.logits, self._cached_tokens[sequence]))
            return results
        finally:
            for sequence in sequences:
                del self._awaited[sequence], self._cached_tokens[sequence]
                self._engine.remove(sequence)

"""Embeds with a chat model: each input is a sequence whose final states are averaged."""

import asyncio
from functools import partial
from typing import Any

import numpy as np

from tokenloom import TokenloomError
from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.loop import Engine
from tokenloom_worker.engine.outputs import Dropped, Output, Read
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.fairness import Owner
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.runtimes.local.embed_inputs import Ids
from tokenloom_worker.runtimes.local.embedder import unit_length
from tokenloom_worker.runtimes.local.errors import error_for


class PooledBatches:
    max_inputs = 16  # each input takes a generation's place in the engine

    def __init__(self, model: LoadedModel, engine: Engine) -> None:
        self._model = model
        self._engine = engine
        self._awaited: dict[Sequence, asyncio.Future[Read | Dropped]] = {}

    async def embed(
        self,
        inputs: list[Ids],
        owner: Owner,
        unnormalized: bool,
        adapter_id: str = "",
        adapter: Any = None,
    ) -> Floats:
        # The salt keeps other callers from learning, through the prefix cache, what was embedded.
        params, salt = SamplingParams(max_tokens=0), f"embedded by {owner.caller}"
        new = partial(Sequence, credit=1, owner=owner, cache_salt=salt, adapter_id=adapter_id)
        sequences = [new(ids, params) for ids in inputs]
        for sequence in sequences:
            sequence.adapter = adapter
            sequence.state_sum = np.zeros(self._model.info.embedding_dimensions)
            self._awaited[sequence] = asyncio.get_running_loop().create_future()
            self._engine.add(sequence)
        try:
            for output in await asyncio.gather(*(self._awaited[s] for s in sequences)):
                if isinstance(output, Dropped):
                    raise error_for(output, self._model)
        finally:
            for sequence in sequences:
                del self._awaited[sequence]
                self._engine.remove(sequence)
        sums = np.stack([sequence.state_sum for sequence in sequences])
        return sums / np.array([[len(i)] for i in inputs]) if unnormalized else unit_length(sums)

    def take(self, sequence: Sequence, output: Output) -> None:
        future = self._awaited.get(sequence)
        if future and not future.done() and isinstance(output, Read | Dropped):
            future.set_result(output)

    def fail_all(self, error: TokenloomError) -> None:
        for future in self._awaited.values():
            if not future.done():
                future.set_exception(error)

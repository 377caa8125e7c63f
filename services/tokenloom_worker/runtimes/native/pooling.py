"""Embeds with a chat model: each input is a sequence whose final states are averaged."""

from functools import partial
from typing import Any

import numpy as np

from tokenloom import TokenloomError
from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.fairness import Owner
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.runtimes.local.embed_inputs import Ids
from tokenloom_worker.runtimes.local.embedder import unit_length
from tokenloom_worker.runtimes.native.reads import MAX_READS_AT_ONCE, Reads


class PooledBatches:
    max_inputs = MAX_READS_AT_ONCE

    def __init__(self, model: LoadedModel, reads: Reads) -> None:
        self._model = model
        self._reads = reads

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
        await self._reads.run(sequences)
        sums = np.stack([sequence.state_sum for sequence in sequences])
        return sums / np.array([[len(i)] for i in inputs]) if unnormalized else unit_length(sums)

    def fail_all(self, error: TokenloomError) -> None:
        self._reads.fail_all(error)

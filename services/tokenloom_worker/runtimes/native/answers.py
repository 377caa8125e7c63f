"""Reranks with a chat model: a pair's score comes from the logits of "yes" and "no" after it."""

from typing import Any

import numpy as np

from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.fairness import Owner
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.runtimes.native.reads import MAX_READS_AT_ONCE, Reads
from tokenloom_worker.text.scoring.inputs import Ids


class AnswerLogits:
    def __init__(self, model: LoadedModel, reads: Reads) -> None:
        self._model = model
        self._reads = reads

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
        results = await self._reads.run([sequence_of(inputs[0])])
        for at in range(1, len(inputs), MAX_READS_AT_ONCE):
            batch = inputs[at : at + MAX_READS_AT_ONCE]
            results += await self._reads.run([sequence_of(ids) for ids in batch])
        scores = [[read.logits[0] - sum(read.logits[1:])] for read, _ in results]
        return np.array(scores, np.float32), sum(cached for _, cached in results)

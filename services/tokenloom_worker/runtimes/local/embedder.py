"""Answers Embed a small batch at a time, so that a large request holds no other up for long."""

import math
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Protocol

import numpy as np

from tokenloom import TokenloomError
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse
from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.outputs import NOT_FINITE
from tokenloom_worker.fairness import Owner
from tokenloom_worker.host.threads import TextPool, Ticket, current_owner
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.runtimes.local.embed_inputs import Ids, tokenize_inputs
from tokenloom_worker.runtimes.local.errors import error_for

_BATCH_TOKENS = 512  # padding included; a larger batch gains a CPU nothing
_PACKED_TOKENS = 768  # the tuned encoder takes no longer over these
_INLINE_VALUES = 16_384  # fewer values are quicker to pack than to hand to a thread
_INLINE_BYTES = 1024  # likewise, to tokenize one text

Compute = Callable[[list[Ids], Owner, bool], Awaitable[Floats]]


class Batches(Protocol):
    """Computes the vectors of a batch of inputs."""

    max_inputs: int  # in a batch

    async def embed(self, inputs: list[Ids], owner: Owner, unnormalized: bool) -> Floats:
        """[inputs, dimensions]"""

    def fail_all(self, error: TokenloomError) -> None:
        """Makes every unfinished `embed` raise `error`."""


class Embedder:
    def __init__(self, model: LoadedModel, batches: Batches) -> None:
        self.batches = batches
        self._model = model
        self._threads = TextPool("embed")

    async def embed(self, request: EmbedRequest, compute: Compute | None = None) -> EmbedResponse:
        """`compute` stands in for `batches.embed`."""
        compute = compute or self.batches.embed
        owner, tokenize = current_owner(), partial(tokenize_inputs, request, self._model)
        if len(request.inputs) == 1 and request.ByteSize() <= _INLINE_BYTES:
            inputs = tokenize()
        else:
            inputs = await self._threads.run(Ticket(owner, request.ByteSize()), tokenize)
        vectors = await self._in_batches(compute, inputs, owner, request.unnormalized)
        if vectors.size <= _INLINE_VALUES:
            return self._response(request, inputs, vectors)
        respond = partial(self._response, request, inputs, vectors)
        return await self._threads.run(Ticket(owner, vectors.size), respond)

    async def logits(self, inputs: list[Ids], owner: Owner) -> tuple[Floats, int]:
        """A classifier's, for the Scorer. An encoder has no cached tokens."""
        return await self._in_batches(self.batches.embed, inputs, owner, False), 0

    async def _in_batches(
        self, compute: Compute, inputs: list[Ids], owner: Owner, unnormalized: bool
    ) -> Floats:
        encoder, most = self._model.backend.encoder, self.batches.max_inputs
        packs = encoder and encoder.tuned
        batches = list(_group_in_order(inputs) if packs else _group_by_length(inputs, most))
        parts = [await compute([inputs[i] for i in b], owner, unnormalized) for b in batches]
        return np.concatenate(parts, dtype=np.float32)[np.argsort(np.concatenate(batches))]

    def _response(self, request: EmbedRequest, inputs: list[Ids], vectors: Floats) -> EmbedResponse:
        if not np.isfinite(vectors).all():
            raise error_for(NOT_FINITE, self._model)
        if 0 < request.dimensions < vectors.shape[1]:
            vectors, encoder = vectors[:, : request.dimensions], self._model.backend.encoder
            if (not encoder or encoder.unit_length) and not request.unnormalized:
                vectors = unit_length(vectors)
        response = EmbedResponse(
            prompt_tokens=sum(map(len, inputs)), model=self._model.info.names[0]
        )
        for vector in vectors:
            response.embeddings.add(values=vector.tolist())
        return response


def unit_length(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _group_by_length(inputs: list[Ids], most: int) -> Iterator[list[int]]:
    """Indexes of inputs of about the same length, so that little of a batch is padding."""
    order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
    while order:
        count = min(most, max(1, _BATCH_TOKENS // len(inputs[order[0]])))
        yield order[:count]
        del order[:count]


def _group_in_order(inputs: list[Ids]) -> Iterator[list[int]]:
    """Indexes of inputs for the tuned encoder, which has no padding."""
    total, first, tokens = sum(map(len, inputs)), 0, 0
    # Batches are of equal size, because even a small one reads all the weights.
    enough = total / math.ceil(total / _PACKED_TOKENS)
    for index, ids in enumerate(inputs):
        if tokens >= enough or (tokens and tokens + len(ids) > _PACKED_TOKENS):
            yield list(range(first, index))
            first, tokens = index, 0
        tokens += len(ids)
    yield list(range(first, len(inputs)))

"""Runs batches through an encoder, on the model's thread."""

import asyncio
import logging
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from tokenloom import TokenloomError
from tokenloom.internal.rpc.transport import MAX_EMBED_INPUTS
from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.outputs import dropped_by
from tokenloom_worker.engine.thread import ModelThread
from tokenloom_worker.fairness import Owner
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.runtimes.local.embed_inputs import Ids
from tokenloom_worker.runtimes.local.errors import error_for

log = logging.getLogger(__name__)


class EncoderBatches:
    max_inputs = MAX_EMBED_INPUTS

    def __init__(self, model: LoadedModel, thread: ModelThread) -> None:
        assert model.backend.encoder
        self._model = model
        self._encoder = model.backend.encoder
        self._thread = thread
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by caller
        self._awaited: set[asyncio.Future[Floats]] = set()

    async def embed(self, inputs: list[Ids], owner: Owner, unnormalized: bool) -> Floats:
        encoder = self._encoder
        if unnormalized and encoder.unit_length:
            encoder = replace(encoder, after_pooling=encoder.after_pooling[:-1])
        # The thread takes jobs in order, so a caller may have only one batch in the queue.
        async with self._turns.setdefault(owner.caller, asyncio.Lock()):
            job = asyncio.wrap_future(self._thread.submit(partial(encoder.embed, inputs)))
            self._awaited.add(job)
            try:
                return await job
            except TokenloomError:
                raise
            except Exception as error:
                log.exception("an embedding failed")
                raise error_for(dropped_by(error), self._model) from error
            finally:
                self._awaited.remove(job)

    def fail_all(self, error: TokenloomError) -> None:
        for job in self._awaited:
            if not job.done():
                job.set_exception(error)

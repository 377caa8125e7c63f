"""Gives generations their images' features: from memory, or by running the tower once."""

import asyncio
import logging
import threading
import time
from collections import OrderedDict
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom_worker.batch import Floats
from tokenloom_worker.checkpoint.faults import one_line
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.engine.thread import ModelThread
from tokenloom_worker.host.threads import FairPool, Ticket
from tokenloom_worker.prompt_images import PlacedImage
from tokenloom_worker.resources import return_freed_memory
from tokenloom_worker.runtimes.native.images.turns import AbandonedError, Pacer, Turns
from tokenloom_worker.runtimes.pipeline.images import ImageFile, ImageReader

log = logging.getLogger(__name__)

_KEPT_BYTES = 2**28
_ROW_BYTES = 1024  # what a token counts as in the queue, whose costs are in bytes


@dataclass
class _Encoding:
    features: asyncio.Future[Floats]
    abandoned: threading.Event
    waiters: int = 0


class Features:
    def __init__(self, reader: ImageReader, engine: ModelThread) -> None:
        self._reader = reader
        self._turns = Turns(engine)
        self._threads = FairPool("images")  # which also bounds the pixels in memory
        self._kept: OrderedDict[bytes, Floats] = OrderedDict()  # least recently used first
        self._kept_bytes = 0
        self._encodings: dict[bytes, _Encoding] = {}

    async def of(self, image: PlacedImage, file: ImageFile, sequence: Sequence) -> Floats:
        if (digest := image.digest) in self._kept:
            self._kept.move_to_end(digest)
            return self._kept[digest]
        if digest not in self._encodings:
            rows, abandoned = sum(map(len, image.runs)), threading.Event()
            resumed = sequence.generated > 0
            ticket = Ticket(sequence.owner, rows * _ROW_BYTES, sequence.priority, resumed)
            running = self._threads.run(ticket, partial(self._encode, file, rows, abandoned))
            self._encodings[digest] = _Encoding(running, abandoned)
        encoding = self._encodings[digest]
        encoding.waiters += 1
        try:
            return self._keep(digest, await asyncio.shield(encoding.features))
        finally:
            encoding.waiters -= 1
            if not encoding.waiters:
                del self._encodings[digest]
                encoding.abandoned.set()
                encoding.features.cancel()

    def close(self) -> None:
        for encoding in self._encodings.values():
            encoding.abandoned.set()
        self._threads.close()

    def _keep(self, digest: bytes, features: Floats) -> Floats:
        if digest not in self._kept:
            self._kept_bytes += features.nbytes
            while self._kept and self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
            self._kept[digest] = features
        return features

    def _encode(self, file: ImageFile, rows: int, abandoned: threading.Event) -> Floats:
        vision, started = self._reader.vision, time.monotonic()
        try:
            inputs = self._reader.process(file).inputs
            with closing(Pacer(self._turns, abandoned)) as pacer:
                features = vision.tower.encode(inputs, pacer.pause)
            if features.shape != (wanted := (rows, 1 + vision.use.early_layers, vision.width)):
                raise ValueError(f"its features have the shape {features.shape}, not {wanted}")
            if not np.isfinite(features).all():
                raise ValueError("its features are NaN or infinite")
        except (TokenloomError, AbandonedError):
            raise
        except MemoryError:
            raise Reason.OUT_OF_MEMORY.error(
                f"{file.field} needs more memory than is free"
            ) from None
        except Exception as error:  # transformers' code can raise anything
            log.exception("the vision tower failed")
            message = f"the model's vision tower failed on {file.field}: {one_line(error)}"
            raise Reason.MODEL_FAILED.error(message) from error
        finally:
            return_freed_memory()
        log.info("encoded an image of %d tokens in %.1f s", rows, time.monotonic() - started)
        return features

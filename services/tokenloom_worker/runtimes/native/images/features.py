"""Gives generations their images' features: from memory, or by running the tower once."""

import asyncio
import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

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
from tokenloom_worker.runtimes.native.images.room import Room
from tokenloom_worker.runtimes.native.images.turns import AbandonedError, Pacer, Turns
from tokenloom_worker.runtimes.pipeline.images import ImageFile, ImageReader

log = logging.getLogger(__name__)

_KEPT_BYTES = 2**28
_UNREAD_BYTES = 2**30
_ROW_BYTES = 1024  # what a token counts as in the queue, whose costs are in bytes
_FLOAT_BYTES = 4
# An encoding keeps its activations between its turns, so free memory decides how many may run.
_ENCODING_BYTES = 2**31
_MIN_ENCODINGS, _MAX_ENCODINGS = 2, 16

_Shape = tuple[int, int, int]  # of `PlacedImage.features`


@dataclass
class _Encoding:
    features: asyncio.Future[Floats]
    abandoned: threading.Event = field(default_factory=threading.Event)
    begun: threading.Lock = field(default_factory=threading.Lock)  # never released
    waiters: int = 0

    def end(self, outcome: Any) -> None:
        if self.features.cancelled():
            return
        if isinstance(outcome, TokenloomError):
            self.features.set_exception(outcome)
        else:
            self.features.set_result(outcome)


class Features:
    def __init__(self, reader: ImageReader, engine: ModelThread, free_bytes: int) -> None:
        self._reader = reader
        self._turns = Turns(engine)
        at_once = min(max(_MIN_ENCODINGS, free_bytes // _ENCODING_BYTES), _MAX_ENCODINGS)
        self._threads = FairPool("images", at_once)
        self._processing = threading.Lock()  # it takes no turns, and holds an image at full size
        self._unread = Room(_UNREAD_BYTES)
        self._kept: OrderedDict[bytes, Floats] = OrderedDict()  # least recently used first
        self._kept_bytes = 0
        self._encodings: dict[bytes, _Encoding] = {}

    async def gather(
        self, sequence: Sequence, images: list[PlacedImage], files: Mapping[bytes, ImageFile]
    ) -> dict[PlacedImage, Floats]:
        """Call `release` once the engine has read the prompt, or the generation has ended."""
        assert sequence.images
        held = [image for image in sequence.images.images if image.features is not None]
        floats = sum(math.prod(self._shape(image)) for image in (*images, *held))
        await self._unread.reserve(sequence, floats * _FLOAT_BYTES)
        return {image: await self._of(image, files[image.digest], sequence) for image in images}

    def release(self, sequence: Sequence) -> None:
        self._unread.release(sequence)

    def close(self) -> None:
        for encoding in self._encodings.values():
            encoding.abandoned.set()
        self._threads.close()

    async def _of(self, image: PlacedImage, file: ImageFile, sequence: Sequence) -> Floats:
        if (digest := image.digest) in self._kept:
            self._kept.move_to_end(digest)
            return self._kept[digest]
        if digest not in self._encodings:
            self._encodings[digest] = _Encoding(asyncio.get_running_loop().create_future())
        encoding, shape = self._encodings[digest], self._shape(image)
        # Each waiter queues a job of its own, so that none waits in another caller's queue.
        resumed = sequence.generated > 0
        ticket = Ticket(sequence.owner, shape[0] * _ROW_BYTES, sequence.priority, resumed)
        job = self._threads.run(ticket, partial(self._encode_once, encoding, file, shape))
        encoding.waiters += 1
        try:
            return self._keep(digest, await asyncio.shield(encoding.features))
        finally:
            job.cancel()
            encoding.waiters -= 1
            if not encoding.waiters:
                del self._encodings[digest]
                encoding.abandoned.set()
                encoding.features.cancel()

    def _shape(self, image: PlacedImage) -> _Shape:
        vision = self._reader.vision
        return sum(map(len, image.runs)), 1 + vision.use.early_layers, vision.width

    def _keep(self, digest: bytes, features: Floats) -> Floats:
        if digest not in self._kept:
            self._kept_bytes += features.nbytes
            while self._kept and self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
            self._kept[digest] = features
        return features

    def _encode_once(self, encoding: _Encoding, file: ImageFile, shape: _Shape) -> None:
        if encoding.begun.acquire(blocking=False):
            with suppress(AbandonedError):
                try:
                    outcome = self._encode(file, shape, encoding.abandoned)
                except TokenloomError as error:
                    outcome = error
                encoding.features.get_loop().call_soon_threadsafe(encoding.end, outcome)

    def _encode(self, file: ImageFile, shape: _Shape, abandoned: threading.Event) -> Floats:
        vision, started = self._reader.vision, time.monotonic()
        try:
            with self._processing:
                if abandoned.is_set():
                    raise AbandonedError
                inputs = self._reader.process(file).inputs
            with closing(Pacer(self._turns, abandoned)) as pacer:
                features = vision.tower.encode(inputs, pacer.pause)
            if features.shape != shape:
                raise ValueError(f"its features have the shape {features.shape}, not {shape}")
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
        log.info("encoded an image of %d tokens in %.1f s", shape[0], time.monotonic() - started)
        return features

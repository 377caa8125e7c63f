"""Finds which tokens a chat's images take. That needs the processor, and not the tower."""

import hashlib
import threading
from collections import OrderedDict
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokenloom import TokenloomError
from tokenloom.internal.images import count_images, images_of
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1.generate_pb2 import Chat, Image
from tokenloom_worker.checkpoint.faults import one_line
from tokenloom_worker.images import decoding
from tokenloom_worker.prompt_images import PlacedImage, PromptImages
from tokenloom_worker.text.chat.format import ChatFormat
from tokenloom_worker.text.chat.images import ImageMarks, ImageSyntax
from tokenloom_worker.text.tokenizer import MAX_TOKENS, TooManyTokensError
from tokenloom_worker.text.windows import UnsplittableError

if TYPE_CHECKING:
    from tokenloom_worker.models.vision.processor import Processed
    from tokenloom_worker.models.vision.vision import Vision

_MAX_OUTLINES = 256
_MAX_PIXELS = 2**30  # in a chat. A small file can hold many, and all are decoded in one job
_IMAGE_BYTES = 2**19  # processing an image takes about as long as tokenizing this much text


class ImageFile(NamedTuple):
    """A request's image. It copies no bytes."""

    image: Image
    field: str


@dataclass(frozen=True)
class _Outline:
    text: str  # that stands for the image in a prompt
    tokens: int  # of that text
    rows: int  # how many of those the tower's features replace
    grid: Any  # its patches along each axis, for a model that asks


class Shown(NamedTuple):
    """A chat's images, in the order of its prompt."""

    files: dict[bytes, ImageFile]  # by digest
    digests: list[bytes]
    outlines: list[_Outline]


def work_bytes(chat: Chat) -> int:
    """What its images add to a Ticket. A small file can hold many pixels."""
    return _IMAGE_BYTES * count_images(chat)


class ImageReader:
    """Any thread may call it. It keeps no pixels, so a request that waits holds only its files."""

    def __init__(self, vision: "Vision", chat_format: ChatFormat) -> None:
        self.vision = vision
        self._chat_format = chat_format
        self._syntax = ImageSyntax(chat_format.template, vision.processor.image_token)
        self._outlines: OrderedDict[bytes, _Outline] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def encode(self, chat: Chat, salt: str = "", room: int = MAX_TOKENS) -> tuple[list[int], Shown]:
        """Raises TooManyTokensError as soon as the tokens are known to exceed `room`."""
        files = [ImageFile(image, field) for field, image in images_of(chat)]
        if (most := self.vision.max_images) and len(files) > most:
            problem = f"have {len(files)} images, and this model takes {most} (--max-images)"
            raise invalid("messages", problem)
        _check_pixels(files)
        digests, outlines = [self._digest(file, salt) for file in files], []
        for digest, file in zip(digests, files, strict=True):
            outlines.append(self._outline(digest, file))
            if sum(outline.tokens for outline in outlines) > room:
                raise TooManyTokensError
        marks = ImageMarks(self._syntax, lambda number: outlines[number].text)
        try:
            ids = self._chat_format.encode(chat, room, marks)
        except UnsplittableError as error:
            raise invalid("messages", str(error)) from error
        in_order = [digests[n] for n in marks.order], [outlines[n] for n in marks.order]
        return ids, Shown(dict(zip(digests, files, strict=True)), *in_order)

    def place(self, prompt: list[int], shown: Shown) -> PromptImages:
        vision = self.vision
        positions = np.flatnonzero(is_image := np.array(prompt) == vision.token_id)
        bounds = list(accumulate((outline.rows for outline in shown.outlines), initial=0))
        if len(positions) != bounds[-1]:
            problem = f"make {len(positions)} image tokens, and their images fill {bounds[-1]}"
            raise invalid("messages", problem)
        images = [
            PlacedImage(digest, _runs(positions[first:end]))
            for digest, (first, end) in zip(shown.digests, pairwise(bounds), strict=True)
        ]
        placed = PromptImages(images, vision.filler_id, bool(vision.use.both_ways_layers))
        longest = max(len(run) for image in images for run in image.runs)
        if placed.both_ways and longest > vision.longest_run:
            problem = f"have an image of {longest} tokens, and a step takes {vision.longest_run}"
            raise invalid("messages", problem, Reason.IMAGE_TOO_LARGE)
        if vision.use.rope_axes:
            grids = [outline.grid for outline in shown.outlines]
            placed.coordinates, placed.shift = vision.tower.coordinates(is_image, grids)
        return placed

    def process(self, file: ImageFile) -> "Processed":
        image = decoding.decode(file.image.data, file.field)
        try:
            return self.vision.processor.process(image)
        except MemoryError:
            raise Reason.OUT_OF_MEMORY.error("the worker ran out of memory") from None
        except Exception as error:  # such as for a shape that the model was not made for
            raise _refused(file, one_line(error)) from error

    def _digest(self, file: ImageFile, salt: str) -> bytes:
        content = hashlib.sha256(file.image.data).digest()
        return hashlib.sha256(content + f"{self.vision.numerics_id} {salt}".encode()).digest()

    def _outline(self, digest: bytes, file: ImageFile) -> _Outline:
        with self._lock:
            if digest in self._outlines:
                self._outlines.move_to_end(digest)
                return self._outlines[digest]
        text, ids, inputs = self.process(file)
        if not (rows := ids.count(self.vision.token_id)):
            raise _refused(file, "it gets no tokens")
        outline = _Outline(text, len(ids), rows, inputs.get("image_grid_thw"))
        with self._lock:
            self._outlines[digest] = outline
            if len(self._outlines) > _MAX_OUTLINES:
                self._outlines.popitem(last=False)
        return outline


def _check_pixels(files: list[ImageFile]) -> None:
    pixels = 0
    for file in files:
        width, height = decoding.open_checked(file.image.data, file.field).size
        if (pixels := pixels + width * height) > _MAX_PIXELS:
            problem = f"takes the request's images past {_MAX_PIXELS} pixels in all"
            raise invalid(file.field, problem, Reason.IMAGE_TOO_LARGE)


def _refused(file: ImageFile, why: str) -> TokenloomError:
    return invalid(file.field, f"was refused by the model's processor: {why}", Reason.INVALID_IMAGE)


def _runs(positions: Any) -> list[range]:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs]

"""Gets the bytes of a body's images, and puts them into its turns."""

import asyncio
import hashlib
from collections.abc import Sequence

from starlette.requests import Request

from tokenloom.internal import images
from tokenloom.internal.rpc.failures import invalid
from tokenloom.internal.rpc.transport import MAX_IMAGES
from tokenloom_gateway.dialects.common.images.content import Conversation, Picture
from tokenloom_gateway.dialects.common.images.fetching import Budget, ImageFetcher
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.dialects.common.resuming import LAST_ID_HEADER
from tokenloom_gateway.keys.callers import Caller
from tokenloom_gateway.limits.lanes import LANES
from tokenloom_gateway.request_state import state_of

Turns = list[Json] | str
Named = Sequence[tuple[str, Picture]]


class LoadedImages:
    def __init__(self, pictures: Named) -> None:
        self.pictures = pictures
        self.size_bytes = sum(len(picture.data) for _, picture in pictures)
        # The dialect's name for each image, by the mesh's. Filled in by `put_into`.
        self.names: dict[str, str] = {}

    def put_into(self, turns: Turns) -> Turns:
        """Replaces each Picture by its bytes."""
        if isinstance(turns, list) and (given := {p: name for name, p in self.pictures}):
            for at, turn in enumerate(turns):
                if isinstance(items := turn.get("content"), list):
                    shown = enumerate(item for item in items if isinstance(item, Picture))
                    self.names |= {f"messages[{at}].images[{i}]": given[p] for i, p in shown}
                    turn["content"] = [getattr(item, "data", item) for item in items]
        return turns


async def load_images(request: Request, body: object) -> LoadedImages:
    pictures = []
    if isinstance(body, Conversation):
        pictures = await bodies.build(request, lambda: list(body.pictures()))
    if pictures:
        await _load(request, pictures)
    return LoadedImages(pictures)


async def _load(request: Request, pictures: Named) -> None:
    if len(pictures) > MAX_IMAGES:
        raise invalid(pictures[MAX_IMAGES][0], f"is past the limit of {MAX_IMAGES} images")
    remote = {f: p for f, p in pictures if p.is_url and not images.is_data_url(p.source)}
    inline = [(field, picture) for field, picture in pictures if field not in remote]
    budget, inline_bytes = Budget(), sum(len(picture.source) for _, picture in inline)
    await LANES.run(inline_bytes, lambda: _decode(inline, budget))
    if not remote:
        return
    if caller := Caller.current():  # a key that is at its limit must cost no download
        caller.check_limits(resumed=bool(request.headers.get(LAST_ID_HEADER)))
    fetcher: ImageFetcher = request.app.state.image_fetcher
    urls = {field: picture.source for field, picture in remote.items()}
    held_bytes = max(len(await request.body()), inline_bytes)  # a history is not in the body
    files = await fetcher.fetch(urls, budget, held_bytes)
    for (field, picture), data in zip(remote.items(), files, strict=True):
        images.media_type(data, field)
        picture.data = data
    state_of(request).fetched_digest = await asyncio.to_thread(_digest, files)


def _decode(pictures: Named, budget: Budget) -> None:
    for field, picture in pictures:
        decode = images.from_data_url if picture.is_url else images.from_base64
        picture.data = decode(picture.source, field)
        images.media_type(picture.data, field)
        budget.spend(len(picture.data), field)


def _digest(files: Sequence[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(data).digest() for data in files)).hexdigest()

"""A chat's images, as the upstream takes them."""

import copy

from tokenloom.internal import images
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom.internal.rpc.transport import MAX_IMAGE_BYTES
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.images.plain import as_plain_file
from tokenloom_worker.runtimes.upstream.engines import Json

_MAX_PLAIN_BYTES = 3 * MAX_IMAGE_BYTES
_SHOWN_BY_TOOLS = "The tool's result has this image:"


def with_plain_images(start: pb.Start) -> pb.Start:
    """A copy, whose files are checked, upright and opaque."""
    start, total_bytes = copy.deepcopy(start), 0
    for field, image in images.images_of(start.spec.chat):
        image.data = data = as_plain_file(image.data, field)
        if (total_bytes := total_bytes + len(data)) > _MAX_PLAIN_BYTES:
            problem = f"takes the images past {_MAX_PLAIN_BYTES} bytes, as PNG and JPEG files"
            raise invalid(field, problem, Reason.IMAGE_TOO_LARGE)
    return start


def content_of(message: pb.ChatMessage, field: str) -> str | list[Json]:
    if not message.images:
        return message.content
    parts, names = [], (f"{field}.images[{index}]" for index in range(len(message.images)))
    for part in images.parts_of(message):
        parts.append(_text(part) if isinstance(part, str) else _image(part.data, next(names)))
    return parts


def text_in(parts: list[Json]) -> str:
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def urls_in(parts: list[Json]) -> list[str]:
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def out_of_tool_turns(turns: list[Json]) -> list[Json]:
    """OpenAI's API has no images in a tool's turn, and servers drop or refuse them there.

    They move to a user's turn after the results, since a call's results must follow it directly.
    """
    moved: list[Json] = []
    shown: list[Json] = []
    for turn in turns:
        content = turn["content"]
        if turn["role"] == "tool" and isinstance(content, list):
            shown += [_text(_SHOWN_BY_TOOLS), *(p for p in content if p["type"] == "image_url")]
            turn = turn | {"content": text_in(content)}
        elif shown and turn["role"] == "user":  # templates refuse two user turns in a row
            own = [_text(content)] if isinstance(content, str) else content
            turn, shown = turn | {"content": [*shown, *own]}, []
        elif shown and turn["role"] != "tool":
            moved.append({"role": "user", "content": shown})
            shown = []
        moved.append(turn)
    return [*moved, {"role": "user", "content": shown}] if shown else moved


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(data: bytes, field: str) -> Json:
    return {"type": "image_url", "image_url": {"url": images.to_data_url(data, field)}}

"""Turns a list of parts into a ChatMessage's content and images."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenloom.internal import images
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.internal.rpc.transport import MAX_IMAGE_BYTES
from tokenloom.v1.generate_pb2 import ChatMessage


def set_parts(message: ChatMessage, parts: Sequence[Any], field: str) -> None:
    """Texts that follow each other are joined by a line break."""
    content, after_text = bytearray(), False
    for index, given in enumerate(parts):
        part = _text_or_image(given, f"{field}[{index}]")
        if isinstance(part, str):
            content += b"\n" * after_text + part.encode()
        else:
            message.images.add(data=part, offset=len(content))
        after_text = isinstance(part, str)
    message.content = content.decode()


def read_image(path: Path, field: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise invalid(field, f"cannot be read: {cause}", Reason.INVALID_IMAGE) from error
    images.media_type(data, field)
    return data


def _text_or_image(part: Any, field: str) -> str | bytes:
    """No value that JSON can hold names a file, so a server may pass its callers' parts on."""
    if isinstance(part, str | bytes):
        return part
    if isinstance(part, os.PathLike):
        return read_image(Path(part), field)
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if kind == "text" and isinstance(text := part["text"], str):
        return text
    if kind != "image_url":
        problem = f"must be text, an image_url, an image's bytes or a Path, not {quoted(str(kind))}"
        raise invalid(field, problem)
    given = part["image_url"]
    if not images.is_data_url(url := given if isinstance(given, str) else given["url"]):
        problem = "must be a data URL, since the client fetches nothing. Pass bytes or a Path"
        raise invalid(field, problem, Reason.INVALID_IMAGE)
    return images.from_data_url(url, field)

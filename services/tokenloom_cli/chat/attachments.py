"""The images of `/image PATH`, as parts of a message."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tokenloom.internal.content import read_image
from tokenloom.internal.images import to_data_url
from tokenloom_service.process import ServiceError

Part = dict[str, Any]
Content = str | list[Part]


def read_parts(typed: str) -> list[Part]:
    """Takes paths as they are typed, or dragged into a terminal."""
    if not typed:
        raise ServiceError("give an image's path: /image PATH")
    urls = (to_data_url(read_image(path, str(path)), str(path)) for path in _paths_in(typed))
    return [{"type": "image_url", "image_url": {"url": url}} for url in urls]


def with_text(images: list[Part], text: str) -> Content:
    return [*images, {"type": "text", "text": text}] if images else text


def as_shown(content: Content) -> str:
    if isinstance(content, str):
        return content
    return " ".join(part["text"] if part.get("type") == "text" else "[image]" for part in content)


def _paths_in(typed: str) -> list[Path]:
    """One path with bare spaces, or any number that are quoted or escaped as for a shell."""
    whole = _path_of(typed.strip("'\""))
    with suppress(ValueError):  # a quote that is not closed
        paths = [_path_of(word) for word in shlex.split(typed)]
        if not os.path.exists(whole) and (len(paths) == 1 or any(map(os.path.exists, paths))):  # noqa: PTH110 (never raises)
            return paths
    return [whole]


def _path_of(name: str) -> Path:
    if name.startswith("file://"):
        return Path(unquote(name.removeprefix("file://")))
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)

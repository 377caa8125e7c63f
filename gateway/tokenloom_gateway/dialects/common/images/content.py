"""A turn's content where it may hold images, in the shapes of every dialect."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, PlainValidator

from tokenloom.internal.images import check_role
from tokenloom_gateway.dialects.common.requests.fields import RefusalPart, TextPart, text_of

IMAGE_PARTS = ("image_url", "input_image", "image")  # in chats, Responses and Messages
_READ_FIELDS = ("type", "text", "tool_name", "refusal", "image_url", "source")
_NO_FILES = "has an image that is given by file_id, which is not supported: send its data"


@dataclass(eq=False, repr=False)
class Picture:
    """An image as the caller gave it. `loading.load_images` fills `data` in."""

    source: str
    is_url: bool  # otherwise it is bare base64
    data: bytes = b""


@dataclass
class Parts:
    """Content with at least one image."""

    items: list[str | Picture]
    ignored: list[str]  # the parts' fields that have no effect


class Conversation:
    """A body whose turns may hold Pictures."""

    def pictures(self) -> Iterator[tuple[str, Picture]]:
        """Each with the field that holds it. Refuses one in a turn that cannot have any."""
        raise NotImplementedError


class ImageUrl(BaseModel):
    url: str
    detail: str | None = None


class ImagePart(BaseModel):
    type: Literal["image_url", "input_image"]
    image_url: ImageUrl | str


class ImageSource(BaseModel):
    type: Literal["base64", "url"]
    data: str | None = None
    url: str | None = None


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: ImageSource


def items_of(content: str | Parts | None) -> list[str | Picture]:
    return content.items if isinstance(content, Parts) else [content or ""]


def for_turn(content: str | Parts | None) -> str | list[str | Picture] | None:
    return content.items if isinstance(content, Parts) else content


def pictures_in(content: str | Parts | None, name: str, role: str) -> Iterator[tuple[str, Picture]]:
    """Each with its own field. `name` is the content's, and `role` its turn's."""
    for index, item in enumerate(items_of(content)):
        if isinstance(item, Picture):
            check_role(role, field := f"{name}[{index}]")
            yield field, item


def _content(given: Any) -> str | Parts:
    if isinstance(given, str):
        return given
    if not isinstance(given, list):
        raise ValueError("must be a valid string, or a list of parts")
    items = [_item(part, index) for index, part in enumerate(given)]
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) == len(items):
        return "\n".join(texts)
    return Parts(items, [name for part in given for name in _ignored(part)])


def _item(part: Any, index: int) -> str | Picture:
    if not isinstance(part, dict) or part.get("type") not in IMAGE_PARTS:
        return text_of(part, index, supported="text and images are")
    if "source" in part:
        return _from_source(part["source"])
    if part.get("file_id"):
        raise ValueError(_NO_FILES)
    given = part.get("image_url")
    if not isinstance(url := given.get("url") if isinstance(given, dict) else given, str):
        needed = "source" if part["type"] == "image" else "URL in image_url"
        raise ValueError(f"has a part of type {part['type']} with no {needed}, at [{index}]")
    return Picture(url, is_url=True)


def _from_source(source: Any) -> Picture:
    kind = source.get("type") if isinstance(source, dict) else None
    if kind == "file":
        raise ValueError(_NO_FILES)
    if kind in ("base64", "url"):
        given = source.get("url" if kind == "url" else "data")
        if isinstance(given, str):
            return Picture(given, is_url=kind == "url")
    raise ValueError("must give an image as base64 with its data, or as url with its url")


def _ignored(part: dict[str, Any]) -> Iterator[str]:
    """`detail` is among them, since the model's own processor chooses the resolution."""
    fields = {name: value for name, value in part.items() if name not in _READ_FIELDS}
    if isinstance(inner := part.get("image_url"), dict):
        fields |= {f"image_url.{name}": value for name, value in inner.items() if name != "url"}
    return (name for name, value in fields.items() if value not in (None, "auto"))


_Spelt = str | list[TextPart | RefusalPart | ImagePart | ImageBlock]
Content = Annotated[str | Parts, PlainValidator(_content, _Spelt)]
Source = Annotated[Picture, PlainValidator(_from_source, ImageSource)]

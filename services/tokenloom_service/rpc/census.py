"""Counts what is in a serialized message, and builds none of it."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.transport import MAX_PROMPT_IDS
from tokenloom.v1.generate_pb2 import ChatMessage

MAX_ENTRIES = 2**16
MAX_IDS = 3 * MAX_PROMPT_IDS  # a resume has the prompt twice, and the answer

# Walking costs more than parsing, so a message with only flat lists is counted by its size.
_BYTES_PER_ENTRY = 32
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5  # wire types
_IMAGES_TAG = ChatMessage.IMAGES_FIELD_NUMBER << 3 | _BYTES
_ID_LISTS = ("ids", "prompt_token_ids", "token_ids")
_CONTINUING_BYTES = bytes(range(0x80, 0x100))  # each of the others ends a varint


class Census:
    def __init__(self, raw: bytes) -> None:
        self._raw = raw
        self._entries = self._ids = 0
        self.image_bytes = 0

    def count(self, kind: Any, start: int = 0, end: int | None = None) -> None:
        """Raises at the first field that passes a limit. `kind` is the message's descriptor."""
        walked, weighed, id_lists = _tags(kind)
        for tag, first, last in _fields(self._raw, start, len(self._raw) if end is None else end):
            self._entries += 1
            if kind is ChatMessage.DESCRIPTOR and tag == _IMAGES_TAG:
                self.image_bytes += last - first
            elif tag in walked:
                self.count(walked[tag], first, last)
            elif tag in weighed:
                self._entries += (last - first) // _BYTES_PER_ENTRY
            elif tag in id_lists:
                self._ids += len(self._raw[first:last].translate(None, _CONTINUING_BYTES))
                if self._ids > MAX_IDS:
                    raise _too_many(f"{MAX_IDS} token ids")
            if self._entries > MAX_ENTRIES:
                raise _too_many(f"{MAX_ENTRIES} fields and list entries")


def integer_field(raw: bytes, number: int) -> int:
    """0 if it is not among the first fields."""
    fields = islice(_fields(raw, 0, len(raw)), 16)
    return next((_varint(raw, at)[0] for tag, at, _ in fields if tag == number << 3 | _VARINT), 0)


def _too_many(limit: str) -> TokenloomError:
    return Reason.REQUEST_TOO_LARGE.error(f"the request has more than the limit of {limit}")


@cache
def _tags(kind: Any) -> tuple[dict[int, Any], set[int], set[int]]:
    """The messages to walk, those to count by their size, and the lists of token ids."""
    fields = {field.number << 3 | _BYTES: field for field in kind.fields}
    inner = {tag: field.message_type for tag, field in fields.items() if field.message_type}
    return (
        {tag: message for tag, message in inner.items() if _has(message, _needs_walking)},
        {tag for tag, message in inner.items() if _has(message, _lists_objects)},
        {tag for tag, field in fields.items() if field.name in _ID_LISTS and tag not in inner},
    )


def _has(kind: Any, test: Callable[[Any], bool]) -> bool:
    return any(test(f) or (f.message_type and _has(f.message_type, test)) for f in kind.fields)


def _lists_objects(field: Any) -> bool:
    objects = (FieldDescriptor.TYPE_MESSAGE, FieldDescriptor.TYPE_STRING)
    return field.is_repeated and field.type in objects


def _needs_walking(field: Any) -> bool:
    listed = field.is_repeated and field.message_type
    return field.name in _ID_LISTS or (bool(listed) and not listed.GetOptions().map_entry)


def _fields(raw: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's tag, and where its value starts and ends."""
    while at < end:
        tag, start = _varint(raw, at)
        if (wire_type := tag & 7) == _BYTES:
            size, start = _varint(raw, start)
            at = start + size
        elif wire_type == _VARINT:
            at = _varint(raw, start)[1]
        else:
            at = start + {_FIXED64: 8, _FIXED32: 4}.get(wire_type, end)
        if at > end:
            raise DecodeError("a field runs past the end of its message")
        yield tag, start, at


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    if at < len(raw) and (value := raw[at]) < 0x80:
        return value, at + 1
    value = 0
    for index, byte in enumerate(raw[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value % 2**64, at + index + 1
    raise DecodeError("a number has no end")

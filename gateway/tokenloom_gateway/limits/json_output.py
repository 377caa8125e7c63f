"""Writes JSON in pieces, so that a long reply is never whole in memory, nor holds the GIL long."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Generic, TypeVar

from pydantic_core import core_schema, to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom_gateway.limits.lanes import LANES

PIECE_BYTES = 32 * 1024
_SIZED_BYTES = 2**20  # a longer reply has no Content-Length
_HOLE = secrets.token_hex(16)
_QUOTED_HOLE = to_json(_HOLE)

Item = TypeVar("Item")


class LongList(Generic[Item]):
    """An array whose items are made as they are written, `batch` at a time.

    In a reply's type, its field is an Iterable.
    """

    def __init__(self, items: Callable[[], Iterable[Item]], batch: int) -> None:
        self._items = items
        self._batch = batch

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items())

    def encode(self) -> Iterator[bytes]:
        items, separator = iter(self), b""
        yield b"["
        while batch := list(islice(items, self._batch)):
            yield separator
            yield from _encode(batch, slice(1, -1))
            separator = b","
        yield b"]"


class LongText:
    def __init__(self, text: str) -> None:
        self.text = text

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        return core_schema.str_schema()  # for OpenAPI

    def encode(self) -> Iterator[bytes]:
        yield b'"'
        for start in range(0, len(self.text), PIECE_BYTES):
            yield to_json(self.text[start : start + PIECE_BYTES])[1:-1]
        yield b'"'


def pieces(value: object) -> Iterator[bytes]:
    """JSON in pieces of whole characters. All but the last piece have PIECE_BYTES or more."""
    gathered = b""
    for part in _encode(value, slice(None)):
        gathered += part
        if len(gathered) >= PIECE_BYTES:
            yield gathered
            gathered = b""
    yield gathered


async def json_response(value: object, headers: Mapping[str, str] | None = None) -> Response:
    """`value` may hold LongLists and LongTexts."""
    rest, start = pieces(value), bytearray()
    for piece in rest:
        start += piece
        if len(start) > _SIZED_BYTES:
            return _ChunkedJson(chain([bytes(start)], rest), headers)
        if len(piece) >= PIECE_BYTES:
            await LANES.take_turn()
    return Response(bytes(start), headers=headers, media_type="application/json")


def _encode(value: object, kept: slice) -> Iterator[bytes]:
    long_values: list[LongList[object] | LongText] = []

    def leave_hole(long_value: LongList[object] | LongText) -> str:
        long_values.append(long_value)
        return _HOLE

    first, *others = to_json(value, fallback=leave_hole)[kept].split(_QUOTED_HOLE)
    yield first
    for long_value, after in zip(long_values, others, strict=True):
        yield from long_value.encode()
        yield after


class _ChunkedJson(Response):
    media_type = "application/json"

    def __init__(self, body: Iterator[bytes], headers: Mapping[str, str] | None) -> None:
        self.status_code, self.background = 200, None
        self.init_headers(headers)
        self._pieces = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for piece in self._pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await LANES.take_turn()
        await send({"type": "http.response.body", "body": b""})

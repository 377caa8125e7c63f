"""A route's entry in OpenAPI. Routes read their own bodies, so FastAPI cannot infer it."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.dialects.common.resuming import LAST_ID_HEADER, RESUMABLE_HEADER

_EVENT = {
    "data": {"type": "string", "description": "JSON, or [DONE]."},
    "event": {"type": "string"},
    "id": {"type": "string", "description": "In a resumable stream."},
}
_STREAM_HEADERS = (
    (RESUMABLE_HEADER, "boolean", "Gives each event of a stream an id."),
    (LAST_ID_HEADER, "string", "With the same body, streams the events that follow this one."),
)
_EVENTS = {"schema": {"type": "object", "properties": _EVENT}}


def documented(reply: Any, error: Any, body: Any = None, streams: bool = False) -> Json:
    """Arguments for a route's decorator."""
    return {"openapi_extra": _Deferred(lambda: _operation(reply, error, body, streams))}


class _Deferred(Mapping[str, Any]):
    """Built when it is first read, which keeps the schemas out of the gateway's start-up."""

    def __init__(self, build: Callable[[], Json]) -> None:
        self._build = cache(build)

    def __getitem__(self, key: str) -> Any:
        return self._build()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._build())

    def __len__(self) -> int:
        return len(self._build())


def _operation(reply: Any, error: Any, body: Any, streams: bool) -> Json:
    success = (_content(reply) if reply else {}) | (
        {"text/event-stream": _EVENTS} if streams else {}
    )
    extra: Json = {
        "responses": {
            "200": {"description": "The answer.", "content": success},
            "4XX": {"description": "The request was refused.", "content": _content(error)},
            "5XX": {"description": "It could not be served.", "content": _content(error)},
        }
    }
    if streams and body:
        extra["parameters"] = [
            {"name": name, "in": "header", "schema": {"type": kind}, "description": description}
            for name, kind, description in _STREAM_HEADERS
        ]
    if body:
        extra["requestBody"] = {"required": True, "content": _content(body)}
    return extra


def _content(shape: Any) -> Json:
    schema = TypeAdapter(shape).json_schema(ref_template="#/components/schemas/{model}")
    return {"application/json": {"schema": schema}}

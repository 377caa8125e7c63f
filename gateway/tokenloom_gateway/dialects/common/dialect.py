"""What a dialect gives the gateway, and what the gateway gives a dialect's routes."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from tokenloom import TokenloomError
from tokenloom_gateway.dialects.common.choices import Choices
from tokenloom_gateway.dialects.common.errors import http_headers, http_status
from tokenloom_gateway.keys.mesh import KeyedMesh
from tokenloom_gateway.store.client import StoreClient


class Reply(Protocol):
    """An answer in a dialect's JSON. `respond` adds moves to events, unless `tells_moves`."""

    choices: Choices

    async def whole(self) -> Mapping[str, object]: ...

    def events(self) -> AsyncGenerator[bytes]: ...


# Takes a reply, the request's body and the names of the body's fields. Gives the reply to stream.
StreamAdapter = Callable[[Reply, bytes, frozenset[str]], Reply]


@dataclass(frozen=True)
class RouteContext:
    mesh: KeyedMesh  # as the current caller's key lets it be seen and used
    store: StoreClient
    ping_seconds: float
    stream_adapters: Sequence[StreamAdapter]  # of all dialects


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One HTTP API. Only `routes` and `error_body` are required.

    Attributes:
        routes: Makes the routes. Keys, limits and metrics apply to them with no further code.
        error_body: The JSON for any error on the path of one of the routes.
        error_status: The HTTP status that goes with `error_body`.
        path_prefix: Paths that begin so get `error_body` too, even if they have no route.
        base_url_hint: For a path that has no route, advice on the client's base URL, or "".
        health_paths: Further paths of /health.
        key_header: Where the dialect's clients send an API key, if not in Authorization.
        model_routes: Paths that are also served as /models/NAME/PATH.
        model_paths: Other paths that name a model: from a regex whose group is the name, to the
            path that serves it.
        placeholder_models: What the dialect's clients send as the name when they have no model.
        model_suffix: What the dialect's clients may append to a model's name.
        stream_adapter: Mends another dialect's stream, when this dialect's client asked for it.
    """

    routes: Callable[[RouteContext], APIRouter]
    error_body: Callable[[TokenloomError], Mapping[str, object]]
    error_status: Callable[[TokenloomError], int] = http_status
    path_prefix: str | None = None
    base_url_hint: Callable[[str], str] | None = None
    health_paths: Sequence[str] = ()
    key_header: str | None = None
    model_routes: Sequence[str] = ()
    model_paths: Mapping[str, str] = field(default_factory=dict)
    placeholder_models: Sequence[str] = ()
    model_suffix: str = ""
    stream_adapter: StreamAdapter | None = None

    def error_response(self, error: TokenloomError) -> Response:
        return JSONResponse(self.error_body(error), self.error_status(error), http_headers(error))

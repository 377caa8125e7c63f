"""All dialects together, as the rest of the server sees them."""

import re
from collections.abc import Sequence

from starlette.responses import Response
from starlette.routing import Route

from tokenloom import TokenloomError
from tokenloom_gateway.dialects.common.dialect import Dialect, RouteContext
from tokenloom_gateway.dialects.registry import DIALECTS
from tokenloom_gateway.keys.mesh import KeyedMesh
from tokenloom_gateway.store.client import StoreClient


class Dialects:
    def __init__(self, mesh: KeyedMesh, store: StoreClient, ping_seconds: float) -> None:
        adapters = [dialect.stream_adapter for dialect in DIALECTS if dialect.stream_adapter]
        context = RouteContext(mesh, store, ping_seconds, adapters)
        self.routers = [dialect.routes(context) for dialect in DIALECTS]
        self.health_paths = ["/health", *(path for d in DIALECTS for path in d.health_paths)]
        self.key_headers = [dialect.key_header for dialect in DIALECTS if dialect.key_header]
        self._route_patterns = [
            ([route.path_regex for route in router.routes if isinstance(route, Route)], dialect)
            for router, dialect in zip(self.routers, DIALECTS, strict=True)
        ]
        self._paths = {getattr(route, "path", "") for r in self.routers for route in r.routes}
        self._under_a_model = _under_a_model([path for d in DIALECTS for path in d.model_routes])
        self._model_paths = [
            (re.compile(pattern), path) for d in DIALECTS for pattern, path in d.model_paths.items()
        ]

    def split_path(self, path: str) -> tuple[str | None, str]:
        """The model that `path` names, if any, and the path of the route that serves it."""
        # A base URL that ends in a slash often gives two. Only a model's name needs its own.
        tidied = re.sub("/+", "/", path).rstrip("/") or path[:1]  # "" if the URL never arrived
        if tidied in self._paths:
            return None, tidied
        path = re.sub("^/+v1/+", "/v1/", path)
        for pattern, route in self._model_paths:
            if match := pattern.fullmatch(path):
                return match[1], route
        if match := self._under_a_model.fullmatch(path):
            return match[1], match[2] or "/"
        return None, path

    def plain_model_name(self, name: str) -> str | None:
        """Undoes what clients do to a model's name. None if `name` stands for no model."""
        if any(name in dialect.placeholder_models for dialect in DIALECTS):
            return None
        for dialect in DIALECTS:
            name = name.removesuffix(dialect.model_suffix)
        return name

    def base_url_hint(self, path: str) -> str:
        hints = (dialect.base_url_hint(path) for dialect in DIALECTS if dialect.base_url_hint)
        return next(filter(None, hints), "")

    def error_response(self, path: str, error: TokenloomError) -> Response:
        """`path` is a route's, with no model's name before it."""
        return self._owner_of(path).error_response(error)

    def _owner_of(self, path: str) -> Dialect:
        for patterns, dialect in self._route_patterns:
            has_prefix = dialect.path_prefix and path.startswith(dialect.path_prefix)
            if has_prefix or any(pattern.fullmatch(path) for pattern in patterns):
                return dialect
        return DIALECTS[0]


def _under_a_model(routes: Sequence[str]) -> re.Pattern[str]:
    """Its groups are the model's name, which may hold slashes, and the route."""
    return re.compile(rf"/models/(.+?)/*?(/health|{'|'.join(map(re.escape, routes))}|/?)")

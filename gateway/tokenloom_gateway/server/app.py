"""The HTTP application."""

from functools import cache, partial

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from tokenloom import __version__
from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import quoted
from tokenloom.internal.rpc.request_ids import REQUEST_ID_HEADER
from tokenloom_gateway.dialects.common.choices import WORKER_HEADER
from tokenloom_gateway.dialects.common.images.fetching import ImageFetcher
from tokenloom_gateway.ignored import IGNORED_HEADER
from tokenloom_gateway.keys.callers import KeyAuthenticator
from tokenloom_gateway.keys.usage import RATE_LIMIT_HEADERS
from tokenloom_gateway.request_state import state_of
from tokenloom_gateway.server.dialects import Dialects
from tokenloom_gateway.server.middleware import Admission, Traffic, is_public
from tokenloom_gateway.server.model_paths import ModelPaths
from tokenloom_gateway.server.openapi import describe
from tokenloom_gateway.server.operations import operations_routes
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.telemetry.http import Observation
from tokenloom_gateway.telemetry.monitor import GatewayMonitor
from tokenloom_gateway.ui.routes import ui_routes

_OWN_HEADERS = (REQUEST_ID_HEADER, WORKER_HEADER, IGNORED_HEADER)


def create_app(
    mesh: Mesh,
    dialects: Dialects,
    settings: GatewaySettings,
    traffic: Traffic,
    monitor: GatewayMonitor,
    authenticator: KeyAuthenticator,
) -> FastAPI:
    app = FastAPI(
        title="tokenloom", version=__version__, redoc_url=None, swagger_ui_oauth2_redirect_url=None
    )
    app.state.mesh_token = (settings.mesh_token or "").strip()  # signs the ids of events
    app.state.image_fetcher = ImageFetcher(settings.image_addresses())

    def needs_key(method: str, path: str) -> bool:
        return authenticator.demands_token and not is_public(method, path, dialects)

    app.openapi = cache(lambda: describe(app, needs_key, dialects.key_headers))  # type: ignore[method-assign]
    operations = operations_routes(mesh, traffic, monitor, dialects.health_paths)
    for router in (*dialects.routers, operations, ui_routes()):
        app.routes.extend(router.routes)  # include_router would match each request twice
    app.add_exception_handler(HTTPException, partial(_no_such_route, dialects))
    app.add_middleware(Admission, dialects, authenticator, settings.origins(), traffic)
    app.add_middleware(Observation, monitor, {getattr(route, "path", "") for route in app.routes})
    app.add_middleware(ModelPaths, dialects, settings.default_model, mesh.is_served)
    if settings.origins():  # outermost, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins(),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[*_OWN_HEADERS, "retry-after", *RATE_LIMIT_HEADERS],
        )
    return app


async def _no_such_route(dialects: Dialects, request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"there is no route {request.method} {quoted(path)}"
    if error.status_code == 404 and (hint := dialects.base_url_hint(path)):
        message += f". {hint}"
    reason = Reason.METHOD_NOT_ALLOWED if error.status_code == 405 else Reason.ROUTE_NOT_FOUND
    state_of(request).refusal = reason.value
    response = dialects.error_response(path, reason.error(message))
    response.headers.update(error.headers or {})
    return response

"""Serves the page's files. They hold no data, so they need no API key."""

from pathlib import Path

from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from tokenloom_gateway.request_state import state_of

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
_STATIC = Path(__file__).parent / "static"
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # or an upgrade could mix old and new modules
}
# A path is only ever looked up here, so no request can name another file.
_FILES = {
    f"/ui/{file.relative_to(_STATIC)}".removesuffix("/index.html"): (file.read_bytes(), media_type)
    for file in _STATIC.rglob("*")
    if (media_type := _MEDIA_TYPES.get(file.suffix))
}

PATHS = frozenset({*_FILES, "/ui/"})


def ui_routes() -> APIRouter:
    router = APIRouter()

    async def serve(request: Request) -> Response:
        if (path := request.scope["path"]) == "/ui/":
            return RedirectResponse("../ui")
        if path not in _FILES:
            raise HTTPException(404)
        content, media_type = _FILES[path]
        return Response(content, media_type=media_type, headers=_HEADERS)

    for path in ("/ui", "/ui/", "/ui/{name:path}"):
        router.add_api_route(path, serve, methods=["GET", "HEAD"], include_in_schema=False)
    return router


def is_browser_at_root(request: Request) -> bool:
    """Any other caller of / wants the health check."""
    return (
        request.scope["path"] == "/"
        and not state_of(request).path_model
        and "text/html" in request.headers.get("accept", "")
        and not request.headers.get("user-agent", "").startswith("Java/")  # asks for HTML unbidden
    )


def redirect_to_page() -> Response:
    return RedirectResponse("ui")  # relative, so that a proxy's path prefix is kept

"""/health, /livez and /mesh/workers."""

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from tokenloom._mesh.mesh import Mesh
from tokenloom._mesh.summary import summarize
from tokenloom_gateway.middleware import Traffic


def operations_routes(mesh: Mesh, traffic: Traffic) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.head("/health")
    async def health() -> Response:
        status = "draining" if traffic.draining else "ok" if mesh.can_serve() else "no_workers"
        return JSONResponse({"status": status}, 200 if status == "ok" else 503)

    @router.get("/livez")
    @router.head("/livez")
    async def livez() -> Response:
        return JSONResponse({"status": "ok"})

    @router.get("/mesh/workers")
    async def workers() -> Response:
        return JSONResponse(summarize(mesh.snapshot().workers))

    return router

"""What the mesh knows of its models. Each call may wait for the first list of workers."""

import asyncio

from tokenloom import TokenloomError
from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.internal.reasons import Reason
from tokenloom.v1.model_pb2 import Model, TokenizeRequest
from tokenloom.v1.registry_pb2 import Worker


async def describe(mesh: Mesh, name: str | None) -> Model:
    return await asyncio.to_thread(mesh.describe, name or "")


async def describe_loaded(mesh: Mesh, name: str | None) -> Model:
    """An idle model has no details until it has been loaded once, so this makes it load."""
    if (model := await describe(mesh, name)).capabilities:
        return model
    try:
        await mesh.awaiting(mesh.tokenize, TokenizeRequest(model=name or "", prompt="."))
    except TokenloomError as error:
        if error.reason == Reason.LOAD_FAILED:
            raise
    return await describe(mesh, name)


async def served_models(mesh: Mesh) -> list[Model]:
    return await asyncio.to_thread(mesh.models)


async def replicas_of(mesh: Mesh, model: Model) -> list[Worker]:
    workers = await asyncio.to_thread(mesh.workers)
    return [w for w in workers if any(served.names[0] == model.names[0] for served in w.models)]

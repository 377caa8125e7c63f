"""/v1/files and /v1/batches."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from tokenloom import TokenloomError
from tokenloom.internal.rpc.callers import current_caller
from tokenloom.v1 import batch_pb2 as pb
from tokenloom.v1.batch_pb2_grpc import BatchServiceStub, FileServiceStub
from tokenloom_gateway.dialects.batches import shapes, transfer
from tokenloom_gateway.dialects.batches.requests import (
    BatchBody,
    BatchQuery,
    FileQuery,
    window_seconds,
)
from tokenloom_gateway.dialects.common.dialect import Dialect, RouteContext
from tokenloom_gateway.dialects.common.documented import documented
from tokenloom_gateway.dialects.common.models import served_models
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.openai.replies import error_body
from tokenloom_gateway.dialects.openai.shapes import Error
from tokenloom_gateway.limits.json_output import json_response
from tokenloom_gateway.request_state import state_of
from tokenloom_gateway.store.client import StoreClient
from tokenloom_service.batches import new_id

_gives = partial(documented, error=Error)
_UPLOAD = (
    "A `multipart/form-data` body with `file`, `purpose=batch`, and optionally "
    "`expires_after[seconds]`."
)


def _routes(context: RouteContext) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])
    _add_file_routes(router, context.store)
    _add_batch_routes(router, context)
    return router


def _add_file_routes(router: APIRouter, store: StoreClient) -> None:
    def owner() -> str:
        store.require("/v1/files")
        return current_caller.get()

    async def describe(id_: str) -> pb.StoredFile:
        wanted = pb.GetFileRequest(owner=owner(), id=id_)
        return (await store.call(lambda c: FileServiceStub(c).GetFile, wanted)).file

    @router.post("/v1/files", description=_UPLOAD, **_gives(shapes.FileObject))
    async def create_file(request: Request) -> Response:
        owner()
        return await json_response(shapes.file_object(await transfer.upload(request, store)))

    @router.get("/v1/files", **_gives(shapes.FileList))
    async def list_files(request: Request) -> Response:
        query = bodies.validate(FileQuery, _given(request.query_params))
        wanted = pb.ListFilesRequest(owner=owner(), **query.model_dump(exclude={"order"}))
        wanted.oldest_first = query.order == "asc"
        page = await store.call(lambda c: FileServiceStub(c).ListFiles, wanted)
        return await json_response(shapes.file_list(page))

    @router.get("/v1/files/{file_id}", **_gives(shapes.FileObject))
    async def get_file(file_id: str) -> Response:
        return await json_response(shapes.file_object(await describe(file_id)))

    @router.get("/v1/files/{file_id}/content", response_class=Response, **_gives(None))
    async def get_file_content(file_id: str) -> Response:
        return transfer.Download(store, await describe(file_id))

    @router.delete("/v1/files/{file_id}", **_gives(shapes.FileDeleted))
    async def delete_file(file_id: str) -> Response:
        removal = pb.DeleteFileRequest(owner=owner(), id=file_id)
        await store.call(lambda c: FileServiceStub(c).DeleteFile, removal)
        return await json_response(shapes.FileDeleted(id=file_id, object="file", deleted=True))


def _add_batch_routes(router: APIRouter, context: RouteContext) -> None:
    store = context.store

    def owner() -> str:
        store.require("/v1/batches")
        return current_caller.get()

    @router.post("/v1/batches", **_gives(shapes.Batch, body=BatchBody))
    async def create_batch(request: Request) -> Response:
        new = pb.CreateBatchRequest(owner=owner(), id=new_id("batch_"))
        new.spec.CopyFrom(await _spec_of(request, context))
        made = await store.call(lambda c: BatchServiceStub(c).CreateBatch, new)
        return await json_response(shapes.batch_object(made.batch))

    @router.get("/v1/batches", **_gives(shapes.BatchList))
    async def list_batches(request: Request) -> Response:
        query = bodies.validate(BatchQuery, _given(request.query_params))
        wanted = pb.ListBatchesRequest(owner=owner(), **query.model_dump())
        page = await store.call(lambda c: BatchServiceStub(c).ListBatches, wanted)
        return await json_response(shapes.batch_list(page))

    @router.get("/v1/batches/{batch_id}", **_gives(shapes.Batch))
    async def get_batch(batch_id: str) -> Response:
        wanted = pb.GetBatchRequest(owner=owner(), id=batch_id)
        found = await store.call(lambda c: BatchServiceStub(c).GetBatch, wanted)
        return await json_response(shapes.batch_object(found.batch))

    @router.post("/v1/batches/{batch_id}/cancel", **_gives(shapes.Batch))
    async def cancel_batch(batch_id: str) -> Response:
        wanted = pb.CancelBatchRequest(owner=owner(), id=batch_id)
        found = await store.call(lambda c: BatchServiceStub(c).CancelBatch, wanted)
        return await json_response(shapes.batch_object(found.batch))


async def _spec_of(request: Request, context: RouteContext) -> pb.BatchSpec:
    body, models = await bodies.read(request, BatchBody), []
    with suppress(TokenloomError):  # with no registry, the lines wait as they do for workers
        models = await served_models(context.mesh)
    bases = [model for model in models if not model.parent] or models
    only_model = bases[0].names[0] if len(bases) == 1 else ""
    now = int(time.time())
    return pb.BatchSpec(
        input_file_id=body.input_file_id,
        endpoint=body.endpoint,
        completion_window=body.completion_window,
        created_at=now,
        deadline=now + window_seconds(body.completion_window),
        metadata=body.metadata,
        keep_seconds=body.output_expires_after.seconds if body.output_expires_after else 0,
        known_models=sorted({name for model in models for name in model.names}),
        default_model=state_of(request).model_for(None) or only_model,
    )


def _given(query: Mapping[str, str]) -> dict[str, Any]:
    return {name: value for name, value in query.items() if value}


DIALECT = Dialect(routes=_routes, error_body=error_body)

"""Passes a file from a caller to the store, or back, a chunk at a time."""

from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.callers import current_caller
from tokenloom.v1 import batch_pb2 as pb
from tokenloom.v1.batch_pb2_grpc import FileServiceStub
from tokenloom_gateway.dialects.batches.form import MAX_OTHER_BYTES, Form, check_file_size
from tokenloom_gateway.dialects.batches.requests import FileFields
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.unknown import unknown_fields
from tokenloom_gateway.limits.gzip_input import ENCODINGS
from tokenloom_gateway.request_state import state_of
from tokenloom_gateway.store.client import StoreClient
from tokenloom_service.batches import CHUNK_BYTES, new_id


async def upload(request: Request, store: StoreClient) -> pb.StoredFile:
    owner, id_ = current_caller.get(), new_id("file-")
    check_file_size(int(request.headers.get("content-length", 0)) - MAX_OTHER_BYTES)
    form = Form(request.headers.get("content-type", ""))
    try:
        await _write(request, form, store, pb.WriteFileRequest(owner=owner, id=id_))
        fields = bodies.validate(FileFields, given := form.fields())
        state_of(request).ignored.add_unknown(unknown_fields(fields, given))
        file = pb.StoredFile(
            id=id_, filename=form.filename, purpose=fields.purpose, size_bytes=form.size_bytes
        )
        seconds = fields.expires_after.seconds if fields.expires_after else 0
        finish = pb.FinishFileRequest(owner=owner, file=file, keep_seconds=seconds)
        return (await store.call(lambda c: FileServiceStub(c).FinishFile, finish)).file
    except (TokenloomError, ClientDisconnect) as error:
        # The store would sweep it away within an hour, but a full disk needs the room now.
        if getattr(error, "reason", "") != Reason.STORE_UNAVAILABLE:
            with suppress(TokenloomError):
                removal = pb.DeleteFileRequest(owner=owner, id=id_)
                await store.call(lambda c: FileServiceStub(c).DeleteFile, removal, patience=0)
        raise


async def _write(
    request: Request, form: Form, store: StoreClient, file: pb.WriteFileRequest
) -> None:
    async def flush() -> None:
        offset, data = form.size_bytes - len(form.content), bytes(form.content[:CHUNK_BYTES])
        del form.content[:CHUNK_BYTES]
        part = pb.WriteFileRequest(owner=file.owner, id=file.id, offset=offset, data=data)
        await store.call(lambda c: FileServiceStub(c).WriteFile, part)

    compressed = request.headers.get("content-encoding", "").lower() in ENCODINGS
    async with aclosing(state_of(request).upload.pieces(compressed)) as pieces:
        async for piece in pieces:
            form.feed(piece)
            while len(form.content) >= CHUNK_BYTES:
                await flush()
    if form.content:
        await flush()


class Download(Response):
    """A failure part of the way closes the connection, short of the Content-Length."""

    media_type = "application/octet-stream"  # so that no browser takes a caller's bytes for a page

    def __init__(self, store: StoreClient, file: pb.StoredFile) -> None:
        self.status_code, self.background = 200, None
        length = str(file.size_bytes)
        self.init_headers({"content-length": length, "x-content-type-options": "nosniff"})
        self._store, self._file, self._owner = store, file, current_caller.get()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()  # after which the request is cancelled if its client leaves
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        wanted = pb.ReadFileRequest(owner=self._owner, id=self._file.id)
        while wanted.offset < self._file.size_bytes:
            part = await self._store.call(
                lambda c: FileServiceStub(c).ReadFile, wanted, self._store.stream_patience
            )
            await send(
                {"type": "http.response.body", "body": (data := part.data), "more_body": True}
            )
            wanted.offset += len(data)
        await send({"type": "http.response.body", "body": b""})

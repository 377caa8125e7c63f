"""FileService."""

from contextlib import suppress

import sqlalchemy as sa

from tokenloom.internal.rpc.failures import Context, reports_failures
from tokenloom.v1 import batch_pb2 as pb
from tokenloom.v1.batch_pb2_grpc import FileServiceServicer
from tokenloom_store.database.database import Database
from tokenloom_store.files import queries


class FileService(FileServiceServicer):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def WriteFile(
        self, request: pb.WriteFileRequest, context: Context
    ) -> pb.WriteFileResponse:
        async with reports_failures(context):
            with suppress(sa.exc.IntegrityError):  # a repeat of this call was quicker
                await self._database.write(queries.write, request)
        return pb.WriteFileResponse()

    async def FinishFile(
        self, request: pb.FinishFileRequest, context: Context
    ) -> pb.FinishFileResponse:
        async with reports_failures(context):
            seconds = queries.seconds_to_keep(
                request.keep_seconds, self._database.retention_seconds, "expires_after.seconds"
            )
            file = await self._database.write(queries.finish, request.owner, request.file, seconds)
        return pb.FinishFileResponse(file=file)

    async def GetFile(self, request: pb.GetFileRequest, context: Context) -> pb.GetFileResponse:
        async with reports_failures(context):
            file = await self._database.read(queries.get, request.owner, request.id)
        return pb.GetFileResponse(file=file)

    async def ListFiles(
        self, request: pb.ListFilesRequest, context: Context
    ) -> pb.ListFilesResponse:
        async with reports_failures(context):
            return await self._database.read(queries.page, request)

    async def ReadFile(self, request: pb.ReadFileRequest, context: Context) -> pb.ReadFileResponse:
        async with reports_failures(context):
            data = await self._database.read(
                queries.read, request.owner, request.id, request.offset
            )
        return pb.ReadFileResponse(data=data)

    async def DeleteFile(
        self, request: pb.DeleteFileRequest, context: Context
    ) -> pb.DeleteFileResponse:
        async with reports_failures(context):
            await self._database.write(queries.delete, request.owner, request.id)
        return pb.DeleteFileResponse()

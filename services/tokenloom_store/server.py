"""The store process."""

import asyncio
import logging
from contextlib import suppress

import sqlalchemy as sa

from tokenloom import TokenloomError
from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.internal.rpc import addresses
from tokenloom.internal.rpc.transport import DEFAULT_REPLICA_WAIT
from tokenloom.v1 import batch_pb2, batch_pb2_grpc, store_pb2, store_pb2_grpc
from tokenloom_service.process import OnReady, Shutdown
from tokenloom_service.rpc.server import RpcServer
from tokenloom_service.settings import parse_registries
from tokenloom_store import no_database
from tokenloom_store.batches import queries as batches
from tokenloom_store.batches.runner import BatchRunner
from tokenloom_store.batches.service import BatchService
from tokenloom_store.database.database import Database
from tokenloom_store.database.location import locate
from tokenloom_store.files import queries as files
from tokenloom_store.files.service import FileService
from tokenloom_store.responses import queries as responses
from tokenloom_store.responses.runner import ResponseRunner
from tokenloom_store.responses.service import StoreService
from tokenloom_store.settings import StoreSettings

log = logging.getLogger(__name__)

_CHECK_SECONDS = 2
_SWEEP_SECONDS = 60
_SWEEPS = (responses.delete_expired, batches.delete_expired, files.delete_expired)


async def serve(settings: StoreSettings, on_ready: OnReady) -> None:
    if settings.metrics_port is not None:
        from tokenloom_service.telemetry.metrics import Metrics

        Metrics().listen(settings.host, settings.metrics_port)
    if settings.stores_nothing:
        await no_database.serve(settings, on_ready)
        return
    database = Database(locate(settings.database), settings.retention_seconds())
    server = RpcServer(settings.host, settings.port, settings.authenticator())
    mesh = Mesh(parse_registries(settings.registry), settings.security(), DEFAULT_REPLICA_WAIT)
    runner = ResponseRunner(database, mesh)
    store_pb2_grpc.add_StoreServiceServicer_to_server(StoreService(database, runner), server.grpc)
    batch_runner = BatchRunner(database)
    batch_service = BatchService(database, batch_runner)
    batch_pb2_grpc.add_BatchServiceServicer_to_server(batch_service, server.grpc)
    batch_pb2_grpc.add_FileServiceServicer_to_server(FileService(database), server.grpc)
    shutdown = Shutdown()
    # A database that is down is no reason to exit: callers are told, and it may come back.
    protos = [store_pb2.DESCRIPTOR, batch_pb2.DESCRIPTOR]
    await server.start(protos, healthy=await _is_usable(database))
    loops = (
        runner.keep_saving(),
        runner.keep_taking_over(),
        batch_runner.keep_running(),
        _keep_reporting_health(database, server),
        _keep_sweeping(database),
    )
    tasks = [asyncio.create_task(loop) for loop in (*loops, shutdown.requested.wait())]
    log.info("storing in %s, for %s", database.location, settings.retention)
    log.info("ready on %s", addresses.join(settings.host, server.port))
    on_ready({"port": server.port})
    ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in ended:
        task.result()  # a loop ends only by an error, which must end the process
    await server.stop()


async def _is_usable(database: Database) -> bool:
    try:
        await database.read(lambda db: db.execute(sa.select(1)).all())
    except TokenloomError:
        return False
    return True


async def _keep_reporting_health(database: Database, server: RpcServer) -> None:
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        await server.set_healthy(await _is_usable(database))


async def _keep_sweeping(database: Database) -> None:
    """What has expired is hidden at once. This frees its room."""
    while True:
        for sweep in _SWEEPS:
            with suppress(TokenloomError):
                while await database.write(sweep):
                    pass
        await asyncio.sleep(min(_SWEEP_SECONDS, database.retention_seconds))

"""Any worker's process: bind, load, serve, drain."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from tokenloom import __version__
from tokenloom.internal.rpc import addresses
from tokenloom.v1 import (
    embed_pb2,
    embed_pb2_grpc,
    generate_pb2,
    generate_pb2_grpc,
    model_pb2,
    model_pb2_grpc,
    registry_pb2,
    worker_pb2,
    worker_pb2_grpc,
)
from tokenloom_service.local_workers import mark_process
from tokenloom_service.process import OnReady, ServiceError, Shutdown
from tokenloom_service.rpc.generate_service import GenerateService
from tokenloom_service.rpc.server import RpcServer
from tokenloom_service.settings import parse_registries
from tokenloom_worker.host.departure import Departure
from tokenloom_worker.host.host import Host
from tokenloom_worker.host.lease import Leases
from tokenloom_worker.host.memory.recaller import Recaller
from tokenloom_worker.host.monitor import WorkerMonitor
from tokenloom_worker.host.peers import Peers
from tokenloom_worker.host.runtime import TICK_SECONDS, Runtime, SharesBlocks
from tokenloom_worker.host.services import WorkerServices
from tokenloom_worker.settings import JOIN_SIGNAL, WorkerSettings

log = logging.getLogger(__name__)


async def run_worker(
    settings: WorkerSettings,
    on_ready: OnReady,
    open_runtime: Callable[[], Awaitable[Runtime]],
) -> None:
    registries, security = parse_registries(settings.registry), settings.security()
    server = RpcServer(settings.host, settings.port, settings.authenticator())
    address = _advertised_address(settings, server.port)
    monitor = WorkerMonitor(settings)
    monitor.metrics.listen(settings.host, settings.metrics_port)
    host = Host(await open_runtime(), settings, monitor)
    mark = mark_process(host.id)  # for `tokenloom status`
    if isinstance(host.runtime, SharesBlocks):
        host.runtime.join(Peers(host.id, registries, security))

    shutdown = Shutdown()
    departure = Departure(host, shutdown, settings.supervised)
    generate = GenerateService(Recaller(host.start, host.id).start)
    services = WorkerServices(host, departure.drain)
    generate_pb2_grpc.add_GenerateServiceServicer_to_server(generate, server.grpc)
    model_pb2_grpc.add_ModelServiceServicer_to_server(services, server.grpc)
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(services, server.grpc)
    embed_pb2_grpc.add_EmbedServiceServicer_to_server(services, server.grpc)
    await server.start([p.DESCRIPTOR for p in (embed_pb2, generate_pb2, model_pb2, worker_pb2)])
    listing = registry_pb2.Worker(
        id=host.id,
        address=address,
        models=host.models,
        state=host.state,
        load=host.load(),
        version=__version__,
    )
    leases = departure.leases = Leases(registries, security, listing, later=settings.supervised)
    if settings.supervised:  # a reload lists its new workers only once all of them have loaded
        asyncio.get_running_loop().add_signal_handler(JOIN_SIGNAL, leases.take)
    log.info("%s ready on %s", host.id, addresses.join(settings.host, server.port))
    on_ready({"port": server.port})

    async with asyncio.TaskGroup() as tasks:
        ticking = tasks.create_task(_keep_ticking(host, server, leases, shutdown))
        await departure.begun()
        log.info("leaving, with %d generations to hand over or finish", host.generations)
        host.draining = True
        generate.go_away("the worker is shutting down")
        await departure.wait_until(
            lambda: generate.idle and not host.embed_calls, settings.grace_period
        )
        ticking.cancel()
    leases.close()
    host.close()
    await server.stop()
    monitor.close()
    mark.close()
    if host.runtime.fatal_error:
        raise ServiceError(host.runtime.fatal_error)


async def _keep_ticking(host: Host, server: RpcServer, leases: Leases, shutdown: Shutdown) -> None:
    while True:
        host.tick()
        leases.report(host.state, load := host.load(), host.runtime.info)
        host.monitor.publish(load)
        await server.set_healthy(host.state == registry_pb2.WORKER_STATE_READY)
        if host.runtime.fatal_error:
            shutdown.hurry()
        await asyncio.sleep(TICK_SECONDS)


def _advertised_address(settings: WorkerSettings, port: int) -> str:
    if not settings.advertise:
        # Without a host, each registry fills in the address that this worker connects from.
        return addresses.join("" if addresses.is_wildcard(settings.host) else settings.host, port)
    try:
        host, advertised_port = addresses.split(settings.advertise)
    except ValueError as error:
        raise ServiceError(f"--advertise: {error}") from error
    if addresses.is_wildcard(host):
        raise ServiceError(f"--advertise {settings.advertise}: nobody can dial a wildcard address")
    return addresses.join(host, advertised_port)

"""A gateway process: HTTP and gRPC on one event loop, over one mesh."""

import asyncio
import gc
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from socket import socket

from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.internal.reasons import Reason
from tokenloom_gateway.grpc import relay
from tokenloom_gateway.grpc.front_door import FrontDoor
from tokenloom_gateway.keys.mesh import KeyedMesh
from tokenloom_gateway.server import listeners
from tokenloom_gateway.server.app import create_app
from tokenloom_gateway.server.dialects import Dialects
from tokenloom_gateway.server.http_server import HttpServer
from tokenloom_gateway.server.middleware import Traffic
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.store.batch_lines import LineAnswerer
from tokenloom_gateway.store.batch_stream import keep_answering
from tokenloom_gateway.store.client import StoreClient
from tokenloom_gateway.telemetry.generations import GenerationObserver
from tokenloom_gateway.telemetry.monitor import GatewayMonitor
from tokenloom_service.process import OnReady, Shutdown
from tokenloom_service.rpc.authentication import Authenticator
from tokenloom_service.rpc.server import RpcServer

_HEALTH_POLL_SECONDS = 0.1
# The garbage collector's first threshold. At Python's 700, every step's events would trigger it.
_YOUNG_OBJECTS = 20_000


async def serve(
    settings: GatewaySettings,
    on_ready: OnReady,
    on_workers: Callable[[set[str]], None],
    shared: listeners.SharedListeners | None = None,
) -> None:
    """`on_workers` is told the addresses of the workers that are staying, whenever they change."""
    authenticator = settings.authenticator()
    http_socket, rpc = _listen(settings, authenticator, shared)
    grpc_port = shared.grpc.getsockname()[1] if shared else rpc.port
    ports = {"port": http_socket.getsockname()[1], "grpc_port": grpc_port}

    monitor = GatewayMonitor(settings, authenticator.keyring.usage)
    monitor.metrics.listen(settings.host, settings.metrics_port)
    monitor.keep_publishing()

    shutdown, traffic = Shutdown(), Traffic()
    mesh = KeyedMesh(settings, authenticator.keyring)
    loop_calls = mesh.calls_into(asyncio.get_running_loop())
    mesh.new_observer = partial(GenerationObserver, monitor, loop_calls)
    door = FrontDoor(mesh, monitor)
    store = StoreClient(settings)
    dialects = Dialects(mesh, store, settings.sse_ping_interval)
    app = create_app(mesh, dialects, settings, traffic, monitor, authenticator)
    http = HttpServer(app, dialects, settings)
    await door.open_on(rpc)
    gc.freeze()  # the imports' objects would make each full collection a gap in every stream
    gc.set_threshold(_YOUNG_OBJECTS)

    relaying = relay.relaying(shared.grpc, rpc.port) if shared else nullcontext()
    async with asyncio.TaskGroup() as tasks, relaying:
        tasks.create_task(http.serve([http_socket]))
        health = tasks.create_task(_report_health(mesh, rpc, traffic, on_workers))
        reloading = tasks.create_task(authenticator.keyring.follow(door.feed.changed))
        answerer = LineAnswerer(app, mesh, authenticator.keyring)
        answering = tasks.create_task(keep_answering(store, answerer))
        probing = tasks.create_task(store.keep_probing())
        listeners.announce(settings.host, ports)
        on_ready(ports)

        await shutdown.requested.wait()
        traffic.draining = True
        answering.cancel()  # the store gives its lines to another gateway
        door.generate.go_away("the gateway is shutting down")
        await shutdown.wait_until(
            lambda: door.generate.idle and not traffic.open_requests, settings.grace_period
        )
        mesh.close(Reason.SHUT_DOWN.error("the gateway has shut down"))
        door.feed.close()
        health.cancel()
        reloading.cancel()
        probing.cancel()
        http.should_exit = True
        await rpc.stop()
    monitor.close()


def _listen(
    settings: GatewaySettings,
    authenticator: Authenticator,
    shared: listeners.SharedListeners | None,
) -> tuple[socket, RpcServer]:
    if shared:
        return shared.http, RpcServer(relay.HOST, 0, authenticator)
    listeners.check_before_listening(settings, authenticator)
    http_socket = listeners.listen_for_readers(settings, settings.port)
    return http_socket, RpcServer(settings.host, settings.grpc_port, authenticator)


async def _report_health(
    mesh: Mesh, rpc: RpcServer, traffic: Traffic, on_workers: Callable[[set[str]], None]
) -> None:
    reported: set[str] = set()
    while True:
        await rpc.set_healthy(mesh.can_serve() and not traffic.draining)
        if (workers := mesh.staying()) != reported:
            on_workers(reported := workers)
        await asyncio.sleep(_HEALTH_POLL_SECONDS)

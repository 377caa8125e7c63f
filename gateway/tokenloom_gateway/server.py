"""The gateway process: HTTP and gRPC on one event loop, over one client."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenloom import AsyncClient
from tokenloom._mesh.mesh import Mesh
from tokenloom._process import OnReady, Shutdown
from tokenloom._rpc import addresses, failures
from tokenloom._rpc.server import RpcServer, listen
from tokenloom._settings import parse_registries
from tokenloom_gateway.app import create_app
from tokenloom_gateway.front_door import FrontDoor
from tokenloom_gateway.middleware import Traffic
from tokenloom_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

_HEALTH_POLL_SECONDS = 0.1
_FLUSH_SECONDS = 1
# Longer than the idle limits of common clients and proxies, so that they close first.
_KEEP_ALIVE_SECONDS = 75
_UNSENT_BYTES = 16 * 1024


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Shutdown has them


class _HttpProtocol(HttpToolsProtocol):
    def connection_lost(self, exc: Exception | None) -> None:
        # After a reset uvicorn leaves this timer running, and it holds the last request's memory.
        if self.timeout_keep_alive_task:
            self.timeout_keep_alive_task.cancel()
        super().connection_lost(exc)


async def serve(settings: GatewaySettings, on_ready: OnReady) -> None:
    registries, gate = parse_registries(settings.registry), settings.gate()
    settings.security()  # reports a bad token or file
    http_socket = _listen_http(settings)
    rpc = RpcServer(settings.host, settings.grpc_port, gate)
    if not (gate.tokens or gate.mutual_tls or addresses.is_loopback(settings.host)):
        log.warning("anyone who can reach %s can use the models: see --api-keys", settings.host)

    shutdown, traffic = Shutdown(), Traffic()
    client = AsyncClient(
        registries,
        token=settings.mesh_token,
        tls=settings.mesh_tls,
        replica_wait=settings.replica_wait,
    )
    door = FrontDoor(client._mesh)
    http = _HttpServer(_http_config(create_app(client, settings, traffic), settings))
    await door.open_on(rpc)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(http.serve([http_socket]))
        health = tasks.create_task(_report_health(client._mesh, rpc, traffic))
        port = http_socket.getsockname()[1]
        log.info("ready on %s, gRPC on port %d", addresses.join(settings.host, port), rpc.port)
        on_ready({"port": port, "grpc_port": rpc.port})

        await shutdown.requested.wait()
        traffic.draining = True
        door.generate.go_away("the gateway is shutting down")
        await shutdown.wait_until(
            lambda: door.generate.idle and not traffic.open_requests, settings.grace_period
        )
        client._mesh.close(failures.unavailable("shut_down", "the gateway has shut down"))
        door.feed.close()
        health.cancel()
        http.should_exit = True
        await rpc.stop()


async def _report_health(mesh: Mesh, rpc: RpcServer, traffic: Traffic) -> None:
    while True:
        await rpc.set_healthy(mesh.can_serve() and not traffic.draining)
        await asyncio.sleep(_HEALTH_POLL_SECONDS)


def _listen_http(settings: GatewaySettings) -> socket.socket:
    listener = listen(settings.host, settings.port)
    # Connections inherit these. Without the first, the kernel would queue megabytes for a reader
    # that has stalled; the second drops that reader in the end.
    for name, value in (
        ("TCP_NOTSENT_LOWAT", _UNSENT_BYTES),
        ("TCP_USER_TIMEOUT", min(int(settings.reader_timeout * 1000), 2**31 - 1)),
    ):
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener


def _http_config(app: FastAPI, settings: GatewaySettings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=_HttpProtocol,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        ssl_ca_certs=str(settings.tls_client_ca) if settings.tls_client_ca else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
    )

"""A gRPC server with standard health and reflection."""

import errno
import socket
from collections.abc import Sequence

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenloom.internal.rpc import addresses
from tokenloom.internal.rpc.transport import SHARED_OPTIONS
from tokenloom_service.open_files import file_limit
from tokenloom_service.process import ServiceError
from tokenloom_service.rpc.authentication import Authenticator
from tokenloom_service.rpc.incoming import SizeCheck

# How long a server keeps a connection that has not begun HTTP/2, and a connection that has no call.
HANDSHAKE_SECONDS = 10
_IDLE_SECONDS = 75
_FLUSH_SECONDS = 1.0
# Well above a request, so that an oversized request fails alone, and leaves its stream up.
_MAX_RECEIVED_BYTES = 64 * 2**20

_OPTIONS = (
    *SHARED_OPTIONS,
    ("grpc.max_receive_message_length", _MAX_RECEIVED_BYTES),
    ("grpc.so_reuseport", 0),  # or two servers would share a port, and split its calls
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server_handshake_timeout_ms", HANDSHAKE_SECONDS * 1000),
    ("grpc.max_connection_idle_ms", _IDLE_SECONDS * 1000),
)


class RpcServer:
    """Binds at once, so that a taken port shows before any slow loading. Serves after `start`."""

    def __init__(
        self,
        host: str,
        port: int,
        authenticator: Authenticator,
        options: Sequence[tuple[str, int]] = (),
    ) -> None:
        # gRPC does not say why a bind failed, and takes half of a name's addresses as success.
        with listen(host, port) as trial:
            address = addresses.join(trial.getsockname()[0], port)
        # gRPC cannot be made to drop idle connections early, so they get only half of the files.
        connections = ("grpc.max_allowed_incoming_connections", file_limit() // 2)
        self.grpc = grpc.aio.server(
            interceptors=[*authenticator.interceptors(), SizeCheck()],
            options=[*_OPTIONS, connections, *options],
        )
        try:
            if credentials := authenticator.credentials():
                self.port = self.grpc.add_secure_port(address, credentials)
            else:
                self.port = self.grpc.add_insecure_port(address)
        except (RuntimeError, ValueError) as error:
            raise ServiceError(f"cannot listen on {addresses.join(host, port)}: {error}") from error
        self._health = health.aio.HealthServicer()
        self._services: list[str] = []

    async def start(self, protos: Sequence[FileDescriptor], *, healthy: bool = True) -> None:
        """Starts serving, once the services of `protos` have been added to `grpc`."""
        self._services = [s.full_name for file in protos for s in file.services_by_name.values()]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)
        await self.set_healthy(healthy)
        await self.grpc.start()

    async def set_healthy(self, healthy: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, statuses.SERVING if healthy else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self.grpc.stop(_FLUSH_SECONDS)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        taken = error.errno == errno.EADDRINUSE
        cause = "port in use. Stop what holds it, or choose another." if taken else error.strerror
        raise ServiceError(f"cannot listen on {addresses.join(host, port)}: {cause}") from error

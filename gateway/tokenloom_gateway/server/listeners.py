"""The gateway's listening sockets. This module stays light, for the parent of `--processes`."""

import logging
import os
import socket
from typing import NamedTuple

from tokenloom.internal.rpc import addresses
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_service.rpc.authentication import Authenticator
from tokenloom_service.rpc.server import listen
from tokenloom_service.settings import parse_registries

log = logging.getLogger(__name__)

_UNSENT_BYTES = 16 * 1024


class SharedListeners(NamedTuple):
    """Bound once, by the parent. Each of its processes accepts connections on both."""

    http: socket.socket
    grpc: socket.socket


def check_before_listening(settings: GatewaySettings, authenticator: Authenticator) -> None:
    parse_registries(settings.registry)
    settings.collector()
    settings.image_addresses()
    settings.security()  # reports a bad token or file
    warn_of_a_callers_key(settings)
    if not (
        authenticator.demands_token
        or authenticator.mutual_tls
        or addresses.is_loopback(settings.host)
    ):
        log.warning("anyone who can reach %s can use the models: see --api-keys", settings.host)


def warn_of_a_callers_key(settings: GatewaySettings) -> None:
    if not settings.demands_key and os.environ.get("TOKENLOOM_API_KEY"):
        log.warning(
            "the gateway demands no key: TOKENLOOM_API_KEY is for commands that call one. "
            "To guard this one, set TOKENLOOM_API_KEYS"
        )


def listen_for_readers(settings: GatewaySettings, port: int) -> socket.socket:
    listener = listen(settings.host, port)
    # Connections inherit these. Without the first, the kernel would queue megabytes for a reader
    # that has stalled; the second drops that reader in the end.
    for name, value in (
        ("TCP_NOTSENT_LOWAT", _UNSENT_BYTES),
        ("TCP_USER_TIMEOUT", min(int(settings.reader_timeout * 1000), 2**31 - 1)),
    ):
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener


def announce(host: str, ports: dict[str, int]) -> None:
    log.info(
        "ready on %s, gRPC on port %d", addresses.join(host, ports["port"]), ports["grpc_port"]
    )

"""The services of a mesh on this machine, as children of this process."""

import logging
import secrets
import socket
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenloom.internal.rpc import addresses
from tokenloom_cli.options import build
from tokenloom_cli.processes.service import require_torch
from tokenloom_cli.processes.supervisor import Child, Supervisor
from tokenloom_registry.settings import RegistrySettings
from tokenloom_service.process import ServiceError
from tokenloom_store.database.location import SqliteFile, locate
from tokenloom_store.settings import StoreSettings
from tokenloom_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

# --host and the ports are the gateway's. The rest of the mesh stays on loopback.
INTERNAL: dict[str, Any] = {"host": "127.0.0.1", "port": 0, "metrics_port": None}


def start_registry(supervisor: Supervisor, values: Mapping[str, Any]) -> tuple[Child, str]:
    """Also returns the registry's address, which is known before it listens."""
    host = values.get("registry_host", INTERNAL["host"])
    port = values.get("registry_port") or _reserve_port()
    settings = build(RegistrySettings, values, **INTERNAL | {"host": host, "port": port})
    settings.authenticator()  # so that no worker is started in vain
    return supervisor.start(["registry"], settings), addresses.local_address(host, port)


def start_one_worker(
    supervisor: Supervisor, model: str, values: Mapping[str, Any]
) -> tuple[str, Child]:
    """Starts a registry and a worker. Returns the registry's address, and the worker."""
    require_torch()
    settings = build(WorkerSettings, values, model=model, **INTERNAL)
    registry, address = start_registry(supervisor, values)
    settings = replace(settings, registry=address)
    worker = supervisor.start(["worker", "--", model], settings, keep_ports=False)
    supervisor.tend_until(lambda: registry.ports)
    return address, worker


def storage_of(values: Mapping[str, Any]) -> StoreSettings | None:
    settings = build(StoreSettings, values, **INTERNAL)
    if settings.stores_nothing:
        return None
    try:
        if isinstance(location := locate(settings.database), SqliteFile):
            location.create()
    except OSError as error:
        if settings.database:
            raise ServiceError(f"--database {location}: {error.strerror}") from error
        # Nobody asked for that file, so a read-only home must not keep a model from serving.
        log.warning("storing nothing: %s: %s. See --database", location, error.strerror)
        return None
    return settings


def start_store(supervisor: Supervisor, settings: StoreSettings, registry: str) -> Child:
    # Any user of this machine can reach loopback, so the store demands a secret of its own.
    own = replace(settings, store_token=secrets.token_urlsafe(), port=_reserve_port())
    return supervisor.start(["store"], replace(own, registry=registry))


def _reserve_port() -> int:
    """Leaves a free port in TIME_WAIT, where only a server that asks for it by number gets it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with socket.create_connection(address):
            server.accept()[0].close()
    return int(address[1])

"""`tokenloom serve`: a whole mesh on this machine."""

import json
import logging
import secrets
import shlex
import signal
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.internal.rpc import addresses
from tokenloom_cli.options import build
from tokenloom_cli.processes.metrics_folder import shared_metrics
from tokenloom_cli.processes.service import configure_logging, require_torch
from tokenloom_cli.processes.supervisor import Child, Supervisor
from tokenloom_gateway.server.listeners import warn_of_a_callers_key
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_registry.settings import RegistrySettings
from tokenloom_service.process import ServiceError
from tokenloom_service.settings import Traced
from tokenloom_store.database.location import SqliteFile, locate
from tokenloom_store.settings import StoreSettings
from tokenloom_worker.settings import NO_TOKENIZER, WorkerSettings

log = logging.getLogger(__name__)

# --host and the ports are the gateway's. The rest of the mesh stays on loopback.
_INTERNAL = {"host": "127.0.0.1", "port": 0, "metrics_port": None}


class _Terminated(BaseException):
    pass


def serve(
    models: Sequence[str], replicas: int, values: Mapping[str, Any], adapters: str = ""
) -> None:
    monitoring = build(Traced, values)
    configure_logging("serve", monitoring)
    monitoring.collector()
    warn_of_a_callers_key(build(GatewaySettings, values))  # children inherit none of our variables
    # The gateway's metrics then include the registry's and the workers'.
    with nullcontext() if monitoring.metrics_port is None else shared_metrics():
        _supervise(models, replicas, values, adapters)


def check_upstream_use(
    models: Sequence[str], replicas: int, adapters: str, tokenizer: str | None
) -> None:
    if not models:
        raise ServiceError("--upstream needs MODEL, the name that the model has there")
    if replicas > 1:
        raise ServiceError(
            "--workers cannot be used with --upstream: they would all share that one server. For "
            "replicas, run a registry, a gateway, and `tokenloom worker` for each server."
        )
    if adapters:
        raise ServiceError("--lora-adapters cannot be used with --upstream: give each as a MODEL")
    if len(models) > 1 and tokenizer not in (None, "", NO_TOKENIZER):
        raise ServiceError("--tokenizer suits one MODEL: run one `tokenloom worker` for each")


def _supervise(
    models: Sequence[str], replicas: int, values: Mapping[str, Any], adapters: str
) -> None:
    supervisor, gateway, storage = Supervisor(), None, _storage(values)
    signal.signal(signal.SIGTERM, _raise_terminated)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & would ignore it
    try:
        try:
            registry, workers = start_workers(supervisor, models, replicas, values, adapters)
            settings = build(GatewaySettings, values, registry=registry)
            children = [*workers]
            if storage:
                children.append(store := _start_store(supervisor, storage, registry))
                address = f"127.0.0.1:{store.settings.port}"
                settings = replace(settings, store=address, store_token=store.settings.store_token)
            if adapters and not settings.default_model:
                settings = replace(settings, default_model=workers[0].settings.names()[0])
            gateway = supervisor.start(["gateway"], settings)
            supervisor.tend_until(lambda: gateway.ports and all(c.ports for c in children))
            supervisor.tend_until(lambda: gateway.workers >= len(workers))
            print(_ready_message(gateway, workers, storage), flush=True)
            supervisor.tend_until(lambda: False)
        except _Terminated:
            if gateway:
                supervisor.drain(gateway)
    except (KeyboardInterrupt, _Terminated):
        pass
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        supervisor.stop()


def start_workers(
    supervisor: Supervisor,
    models: Sequence[str],
    replicas: int,
    values: Mapping[str, Any],
    adapters: str = "",
) -> tuple[str, list[Child]]:
    """Starts a registry and the workers. Returns the registry's address, and the workers."""
    if values.get("upstream") is None:
        require_torch()
    served = [build(WorkerSettings, values, model=model) for model in models]
    served += [_adapter(entry, served[0]) for entry in adapters.split(",") if entry.strip()]
    _check_names(served)
    own = _INTERNAL | {"port": (port := _reserve_port())}
    registry = supervisor.start(["registry"], build(RegistrySettings, values, **own))
    if values.get("upstream") is not None:  # any other worker takes far longer than the registry
        supervisor.tend_until(lambda: registry.ports)
    address = f"127.0.0.1:{port}"
    shared: dict[str, Any] = {
        **_INTERNAL,
        "registry": address,
        "neighbours": len(served) * replicas,
    }
    workers = [
        supervisor.start(
            ["worker", "--", one.model], replace(one, place=place, **shared), keep_ports=False
        )
        for place, one in enumerate(one for one in served for _ in range(replicas))
    ]
    supervisor.tend_until(lambda: registry.ports)
    return address, workers


def _storage(values: Mapping[str, Any]) -> StoreSettings | None:
    settings = build(StoreSettings, values, **_INTERNAL)
    if settings.stores_nothing:
        return None
    settings.retention_seconds()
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


def _start_store(supervisor: Supervisor, settings: StoreSettings, registry: str) -> Child:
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


def _adapter(entry: str, base: WorkerSettings) -> WorkerSettings:
    """`entry` is [NAME=]MODEL[@REVISION]."""
    name, _, place = entry.strip().rpartition("=")
    model, _, revision = (place, "", "") if Path(place).is_dir() else place.partition("@")
    base_model = f"{base.model}@{base.revision}" if base.revision else base.model
    return replace(
        base, model=model, name=name or None, revision=revision or None, base_model=base_model
    )


def _check_names(models: Sequence[WorkerSettings]) -> None:
    for name, count in Counter(settings.names()[0] for settings in models).items():
        if count > 1:
            raise ServiceError(
                f"{count} models would be named {name}. --name suits a single MODEL, "
                "and --workers sets the number of replicas."
            )


def _ready_message(gateway: Child, workers: Sequence[Child], storage: StoreSettings | None) -> str:
    settings: GatewaySettings = gateway.settings
    http = addresses.local_address(settings.host, gateway.ports["port"])
    url = f"{'https' if settings.tls_cert else 'http'}://{http}/v1"
    names = list(dict.fromkeys(worker.settings.names()[0] for worker in workers))
    message = {"role": "user", "content": "Why is the sky blue?"}
    body = json.dumps({"model": names[0], "messages": [message], "max_tokens": 100})
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.demands_key else ""
    grpc = addresses.local_address(settings.host, gateway.ports["grpc_port"])
    stored = "Nothing is stored"
    if storage:
        location = locate(storage.database)
        stored = f"Responses, files and batches are kept for {storage.retention} in {location}"
    return (
        f"\ntokenloom is ready at {url} (gRPC at {grpc}), serving {', '.join(names)}\n\n"
        f"  curl {shlex.quote(f'{url}/chat/completions')}{key} -d {shlex.quote(body)}\n\n"
        f"A browser can watch it and chat at {url.removesuffix('v1')}ui\n"
        f"{stored}\n"
    )


def _raise_terminated(*_: object) -> None:
    raise _Terminated

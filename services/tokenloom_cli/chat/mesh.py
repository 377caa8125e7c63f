"""Finds a running mesh that serves the model, or starts one."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tokenloom import Client, TokenloomError
from tokenloom.internal.rpc.transport import LOCAL_MESH
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_cli.options import given_as_flags
from tokenloom_cli.processes.local_mesh import start_one_worker
from tokenloom_cli.processes.service import configure_logging
from tokenloom_cli.processes.supervisor import Supervisor
from tokenloom_service.process import ServiceError
from tokenloom_service.settings import Scope, option_names
from tokenloom_worker.settings import DEFAULT_MODEL, WorkerSettings


@contextmanager
def connect_or_start(
    model: str | None, settings: ConnectionSettings, worker_values: Mapping[str, Any]
) -> Iterator[Client]:
    named_mesh = settings.registry != LOCAL_MESH
    given = given_as_flags(WorkerSettings, worker_values)
    if given and named_mesh:
        raise ServiceError(f"--{min(given).replace('_', '-')} is for the workers of that mesh")
    same_answers = given.issubset(option_names(WorkerSettings, Scope.SAME_ANSWERS))
    with settings.connect() as client:
        if same_answers and _serves(client, model, insist=named_mesh):
            yield client
            return
    configure_logging("chat")
    print(f"No running mesh serves {model or 'a model'} as asked: starting one.", file=sys.stderr)
    supervisor, done = Supervisor(), threading.Event()
    tending = threading.Thread(target=supervisor.tend_until, args=(done.is_set,))
    try:
        values = {**worker_values, "no_request_log": True}  # it shares the terminal
        registry, worker = start_one_worker(supervisor, model or DEFAULT_MODEL, values)
        supervisor.tend_until(lambda: worker.ports)
        with Client(registry) as client:
            supervisor.tend_until(client.workers)
            tending.start()
            yield client
    finally:
        done.set()
        if tending.is_alive():
            tending.join()
        supervisor.stop()


def _serves(client: Client, model: str | None, insist: bool) -> bool:
    try:
        client.describe(model)
    except TokenloomError as error:
        if insist or error.reason not in ("no_registry", "no_workers", "model_not_found"):
            raise
        return False
    return True

"""`tokenloom gateway`: one process, or a parent that holds the ports for several."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NoReturn

from tokenloom_cli.processes.metrics_folder import shared_metrics
from tokenloom_cli.processes.service import SupervisorLine, run_service
from tokenloom_cli.processes.supervisor import POLL_SECONDS, Child, Supervisor
from tokenloom_gateway.server import listeners
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_service.process import OnReady, Shutdown

# For one of several processes: its number, and the descriptors of the sockets that they share.
_MEMBER_VARIABLE = "TOKENLOOM_GATEWAY_MEMBER"
_EXIT_SECONDS = 3  # how long a process may take to leave, after its grace period


def run_gateway(settings: GatewaySettings) -> NoReturn:
    line = SupervisorLine()

    def on_workers(addresses: set[str]) -> None:
        line.tell(workers=sorted(addresses))

    if settings.processes > 1:
        supervise = partial(_supervise, settings, on_workers=on_workers)
        run_service("gateway", supervise, settings, line)

    from tokenloom_gateway.server.process import serve  # the parent does without FastAPI

    role, shared = "gateway", None
    if member := os.environ.pop(_MEMBER_VARIABLE, None):
        number, *descriptors = map(int, member.split())
        role = f"gateway process {number}"
        shared = listeners.SharedListeners(*(socket.socket(fileno=fd) for fd in descriptors))
    run_service(
        role, lambda on_ready: serve(settings, on_ready, on_workers, shared), settings, line
    )


async def _supervise(
    settings: GatewaySettings, on_ready: OnReady, on_workers: Callable[[set[str]], None]
) -> None:
    listeners.check_before_listening(settings, settings.authenticator())
    shutdown, supervisor, reported = Shutdown(), Supervisor(), set[str]()

    async def tend_until(done: Callable[[], bool]) -> None:
        nonlocal reported
        while not (done() or shutdown.requested.is_set()):
            supervisor.tend()
            # A change is passed on once every process has seen it.
            seen = members[0].workers
            if seen != reported and all(member.workers == seen for member in members):
                on_workers(reported := seen)
            await asyncio.sleep(POLL_SECONDS)

    with shared_metrics(), ExitStack() as cleanup:
        cleanup.callback(supervisor.stop)
        if settings.metrics_port is not None:
            from tokenloom_service.telemetry.metrics import Metrics

            Metrics().listen(settings.host, settings.metrics_port)
        with (
            listeners.listen_for_readers(settings, settings.port) as http,
            listeners.listen_for_readers(settings, settings.grpc_port) as grpc,
        ):
            shared = listeners.SharedListeners(http, grpc)
            members = [
                _start(supervisor, settings, n + 1, shared) for n in range(settings.processes)
            ]
            await tend_until(lambda: all(member.ports for member in members))
            if not shutdown.requested.is_set():
                listeners.announce(settings.host, members[0].ports)
                on_ready(members[0].ports)
            await tend_until(lambda: False)
        for member in members:
            member.process.terminate()
        await shutdown.wait_until(
            lambda: all(member.process.poll() is not None for member in members),
            settings.grace_period + _EXIT_SECONDS,
        )


def _start(
    supervisor: Supervisor,
    settings: GatewaySettings,
    number: int,
    shared: listeners.SharedListeners,
) -> Child:
    descriptors = [listener.fileno() for listener in shared]
    return supervisor.start(
        ["gateway"],
        replace(settings, processes=1, metrics_port=None),
        name=f"gateway process {number}",
        variables={_MEMBER_VARIABLE: " ".join(map(str, [number, *descriptors]))},
        descriptors=descriptors,
    )

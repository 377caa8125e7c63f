"""`tokenloom serve`: a whole mesh on this machine."""

import asyncio
import logging
import os
import signal
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace

from tokenloom_cli.config.plan import Invocation, Plan
from tokenloom_cli.fleet import control
from tokenloom_cli.fleet.fleet import Fleet
from tokenloom_cli.fleet.ready import ready_message
from tokenloom_cli.fleet.reloads import Reloads
from tokenloom_cli.fleet.roster import Roster, until
from tokenloom_cli.options import build
from tokenloom_cli.processes.local_mesh import start_registry, start_store, storage_of
from tokenloom_cli.processes.metrics_folder import shared_metrics
from tokenloom_cli.processes.service import configure_logging
from tokenloom_cli.processes.supervisor import POLL_SECONDS, Supervisor
from tokenloom_gateway.server.listeners import warn_of_a_callers_key
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_service.open_files import raise_file_limit
from tokenloom_service.process import ServiceError, Shutdown
from tokenloom_service.settings import Traced

log = logging.getLogger(__name__)

_HANG_UP_SECONDS = 2


def serve(invocation: Invocation) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the file is about to be read anyway
    plan = invocation.plan()
    configure_logging("serve", monitoring := build(Traced, plan.values))
    logging.getLogger("tokenloom_worker.host.lease").setLevel(logging.WARNING)  # of the stand-ins
    for note in filter(None, (each.note for each in plan.deployments)):
        log.info("note: %s", note)
    warn_of_a_callers_key(build(GatewaySettings, plan.values))  # children inherit no variable
    raise_file_limit()
    # The gateway's metrics then include the registry's and the workers'.
    with nullcontext() if monitoring.metrics_port is None else shared_metrics():
        asyncio.run(_supervise(invocation, plan))


async def _supervise(invocation: Invocation, plan: Plan) -> None:
    shutdown, supervisor = Shutdown(), Supervisor()
    async with AsyncExitStack() as cleanup:
        cleanup.callback(supervisor.stop)
        mesh = _Mesh(supervisor, plan)
        cleanup.push_async_callback(mesh.roster.close)
        cleanup.callback(mesh.fleet.stop)
        reloads = Reloads(invocation, mesh.fleet, mesh.gateway_settings.default_model)
        _reload_on_sighup(reloads, shutdown)
        await cleanup.enter_async_context(control.listening(invocation.config, reloads.begin))
        cleanup.push_async_callback(reloads.close)
        starting = asyncio.create_task(mesh.start())
        cleanup.callback(starting.cancel)

        while not shutdown.requested.is_set():
            mesh.tend()
            if starting.done():
                starting.result()
            await asyncio.sleep(POLL_SECONDS)
        starting.cancel()
        await reloads.close()
        # The gateway finishes its open requests, while the others are kept up for it.
        if (gateway := mesh.roster.gateway) and not shutdown.hurried:
            supervisor.leave_untended(gateway)
            gateway.process.terminate()
            while gateway.process.poll() is None and not shutdown.hurried:
                mesh.tend()
                await asyncio.sleep(POLL_SECONDS)


class _Mesh:
    def __init__(self, supervisor: Supervisor, plan: Plan) -> None:
        self._supervisor = supervisor
        self._storage = storage_of(plan.values)
        self._registry, self._address = start_registry(supervisor, plan.values)
        settings = build(GatewaySettings, plan.values, registry=self._address)
        default_model = settings.default_model or plan.default_model
        self.gateway_settings = replace(settings, default_model=default_model)
        self.roster = Roster(supervisor, self._address, settings.security())
        self.fleet = Fleet(self.roster)
        self.fleet.start(plan.deployments)

    def tend(self) -> None:
        self._supervisor.tend()
        self.fleet.tend()

    async def start(self) -> None:
        await until(lambda: self._registry.ports)
        settings, children = self.gateway_settings, []
        if self._storage:
            children.append(store := start_store(self._supervisor, self._storage, self._address))
            address = f"127.0.0.1:{store.settings.port}"
            settings = replace(settings, store=address, store_token=store.settings.store_token)
        gateway = self.roster.gateway = self._supervisor.start(["gateway"], settings)

        def is_ready() -> bool:
            models = self.fleet.models.values()  # a reload may replace them meanwhile
            if models and all(served.failure for served in models):
                raise ServiceError("\n".join(served.failure for served in models))
            listening = all(child.ports for child in (gateway, *children))
            # The ready message reads from a worker's listing what its model can do.
            listed = all(r.listing for served in models for r in served.replicas if r.running)
            return listening and listed and all(served.settled for served in models)

        await until(is_ready)
        models = self.fleet.models.values()
        print(ready_message(gateway, models, self._storage, self._registry.settings), flush=True)


def _reload_on_sighup(reloads: Reloads, shutdown: Shutdown) -> None:
    """A terminal that closes sends SIGHUP too, and `serve` must not outlive it unseen."""
    loop, terminals = asyncio.get_running_loop(), list(filter(os.isatty, range(3)))

    def stop_if_hung_up() -> None:
        if not all(map(os.isatty, terminals)):
            shutdown.hurry()

    def on_sighup() -> None:
        stop_if_hung_up()
        if not shutdown.hurried:
            reloads.begin()
            loop.call_later(_HANG_UP_SECONDS, stop_if_hung_up)  # some terminals signal, then close

    def watch_terminal() -> None:
        if all(map(os.isatty, terminals)):
            loop.call_later(_HANG_UP_SECONDS, watch_terminal)
        else:  # if no SIGHUP follows, `serve` was disowned, and any later one asks for a reload
            loop.call_later(_HANG_UP_SECONDS, terminals.clear)

    loop.add_signal_handler(signal.SIGHUP, on_sighup)
    watch_terminal()

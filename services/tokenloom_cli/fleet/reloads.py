"""Applies the config file again, one reload at a time."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from contextlib import suppress

from tokenloom_cli.config.deployments import Deployment
from tokenloom_cli.config.plan import Invocation, Plan
from tokenloom_cli.fleet.fleet import Fleet, Report
from tokenloom_service.process import ServiceError

log = logging.getLogger(__name__)


class Reloads:
    """A reload that is still loading gives way to a later one that wants something else."""

    def __init__(self, invocation: Invocation, fleet: Fleet, default_model: str | None) -> None:
        self._invocation = invocation
        self._fleet = fleet
        self._default_model = default_model
        self._reading, self._applying = asyncio.Lock(), asyncio.Lock()
        self._newest: list[Deployment] = []
        self._running: set[asyncio.Task[str]] = set()
        self._closed = False

    def begin(self, report: Report = lambda line: None) -> asyncio.Task[str]:
        """The task gives the cause of a failure, or "". It goes on if its requester leaves."""
        self._running.add(task := asyncio.create_task(self._run(report)))
        task.add_done_callback(self._running.discard)
        return task

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _run(self, report: Report) -> str:
        def tell(line: str) -> None:
            log.info("reload: %s", line)
            report(line)

        cause = "serve is stopping"
        try:
            with suppress(asyncio.CancelledError):
                cause = cause if self._closed else await self._reload(tell)
        except ServiceError as error:
            cause = f"nothing was changed: {error}"
        except Exception as error:  # the models that are serving must outlive a bug here
            log.exception("reload crashed")
            cause = f"a bug in tokenloom raised {type(error).__name__}; the log has the trace"
        if cause:
            log.error("reload failed: %s", cause)
        else:
            tell("done")
        return cause

    async def _reload(self, report: Report) -> str:
        config = self._invocation.config
        report(f"reading {config}" if config else "no --config: looking for changed model files")
        async with self._reading:
            wanted = self._newest = (await self._plan()).deployments

        def outdated() -> bool:
            return self._newest is not wanted and self._newest != wanted

        if self._applying.locked():
            report("waiting for an earlier reload")
        async with self._applying:
            await self._fleet.apply(wanted, report, outdated)
            failed = await self._fleet.retry_failed(report, outdated)
        served = (names for each in wanted for names in each.models)
        if self._default_model and not any(self._default_model in names for names in served):
            report(f"note: {self._default_model} stays the default model until serve restarts")
        causes = (f"{s.deployment.name} still cannot be loaded: {s.failure}" for s in failed)
        return f"the rest is applied, but {'; '.join(causes)}" if failed else ""

    async def _plan(self) -> Plan:
        """It may download an adapter. `serve` could not exit before a pool's thread had ended."""
        planned: Future[Plan] = Future()

        def plan() -> None:
            try:
                planned.set_result(self._invocation.plan())
            except Exception as error:
                planned.set_exception(error)

        planned.set_running_or_notify_cancel()
        threading.Thread(target=plan, daemon=True).start()
        return await asyncio.wrap_future(planned)
